// The byte permutation, with a model of it so that the host can run what is built on it.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::ptx {

// Each nibble of `selector` picks one of the eight bytes of `low` and `high`. If the nibble's top
// bit is set, which __byte_perm ignores, the byte's sign is repeated in its place.
NG_HOST_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = ((selector & 4) != 0 ? high : low) >> (selector & 3) * 8 & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << i * 8;
  }
#endif
  return result;
}

}  // namespace ng::ptx
