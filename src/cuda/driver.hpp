// Which drivers can run this build. It needs no CUDA.
#pragma once

#include "core/status.hpp"

namespace ng::cuda {

// Versions are CUDA's own numbers, such as 12080 for 12.8. `driver` is the latest that the driver
// supports, or 0 if there is no driver. Any driver of the runtime's major version will do.
Status check_driver(int ordinal, int driver, int runtime);

}  // namespace ng::cuda
