// A vote among several warps.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Waits at a named barrier for `kWarps`, and returns whether any of their threads voted true.
template <int kWarps>
__device__ __forceinline__ bool bar_red_or(int id, bool vote) {
  uint32_t any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\nbar.red.or.pred p, %2, %3, p;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(uint32_t{vote}), "r"(id), "n"(32 * kWarps)
      : "memory");
  return any != 0;
}

}  // namespace ng::ptx
