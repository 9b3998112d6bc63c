// Instructions on bits and bytes, with models of them so that the host can run what is built on
// them.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::ptx {

// A function's table is its value on these.
inline constexpr uint32_t kLopA = 0xF0;
inline constexpr uint32_t kLopB = 0xCC;
inline constexpr uint32_t kLopC = 0xAA;

// Any bitwise function of three words in one instruction.
template <uint32_t kTable>
NG_HOST_DEVICE uint32_t lop3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTable));
#else
  for (int i = 0; i < 8; ++i) {
    if ((kTable >> i & 1) == 0) continue;
    result |= ((i & 4) != 0 ? a : ~a) & ((i & 2) != 0 ? b : ~b) & ((i & 1) != 0 ? c : ~c);
  }
#endif
  return result;
}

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
