// Any bitwise function of three words in one instruction, with a model of it for the host.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::ptx {

// A function's table is its value on these.
inline constexpr uint32_t kLopA = 0xF0;
inline constexpr uint32_t kLopB = 0xCC;
inline constexpr uint32_t kLopC = 0xAA;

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

}  // namespace ng::ptx
