// A short delay. nanosleep is too coarse for one.
#pragma once

#include <cstdint>

namespace ng::ptx {

__device__ __forceinline__ void pause(uint32_t cycles) {
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < cycles) {
  }
}

}  // namespace ng::ptx
