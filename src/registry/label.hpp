// Labels, which are `name` or `name:parameter=value,...`, and the forcing of kernels by them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "registry/table.hpp"

namespace ng::registry {

std::string label_of(const KernelInfo& kernel, const Config& config);

// A kernel, with any subset of its parameters fixed. By default nothing is forced.
struct Forced {
  const KernelInfo* kernel = nullptr;
  std::array<std::optional<int>, std::tuple_size_v<decltype(Config::values)>> values{};
  std::string origin{};  // Such as `kernel is "name:split=2"`, to begin a message with.

  bool allows(const Config& config) const;
};

// `source` is what messages call the label.
Status parse_label(std::span<const Entry> kernels, std::string_view label, const char* source,
                   Forced& forced);

// Labels with spaces between, at most one for each operation and kind of device.
Status parse_labels(std::span<const Entry> kernels, std::string_view labels, const char* source,
                    std::vector<Forced>& list);

bool serves(const KernelInfo& kernel, std::string_view operation);

// Whether the kernel serves this operation, on this capability's kind of device: CPU or CUDA.
bool competes_for(const KernelInfo& kernel, std::string_view operation, int capability);

}  // namespace ng::registry
