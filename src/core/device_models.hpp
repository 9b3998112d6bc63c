// Descriptions of devices that need no driver: the CPU, and well-known cards.
#pragma once

#include <string_view>

#include "core/kernel.hpp"

namespace ng {

// Its `sm_count` is the number of processors.
const DeviceInfo& cpu_device();

Status describe_model(std::string_view model, DeviceInfo& info);

// Checks a description that a caller wrote, since the planners multiply and divide by its figures.
Status check_description(const DeviceInfo& info);

}  // namespace ng
