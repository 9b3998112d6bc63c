// A prefetch gives a thread no value, and L2 is coherent, so it is safe before the PDL wait.
#pragma once

namespace ng::ptx {

__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

}  // namespace ng::ptx
