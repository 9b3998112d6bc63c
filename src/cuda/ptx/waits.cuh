// Waits that need no mbarrier: at a named barrier, for a word in global memory by which one block
// tells another that its writes are done, and for some cycles to pass.
#pragma once

#include <cstdint>

namespace ng::ptx {

// A block has 16 of these. Whole warps use them, and `kWarps` counts those that take part.
__device__ __forceinline__ void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kWarps>
__device__ __forceinline__ void bar_sync(int id) {
  bar_sync(id, 32 * kWarps);
}

// `wanted` is a predicate, where the compiler would branch.
template <int kWarps>
__device__ __forceinline__ void bar_arrive(int id, bool wanted = true) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p bar.arrive %0, %1;\n}" ::"r"(id),
               "n"(32 * kWarps), "r"(uint32_t{wanted})
               : "memory");
}

__device__ __forceinline__ void st_release(uint32_t* global, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
}

__device__ __forceinline__ uint32_t ld_acquire(const uint32_t* global) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

// Waits until the word is not 0. It traps after 2^26 tries, which is 15 seconds or more.
__device__ __forceinline__ void await_flag(const uint32_t* global) {
#pragma unroll 1
  for (uint32_t tries = 0; ld_acquire(global) == 0; ++tries) {
    if (tries == 1U << 26) __trap();
  }
}

// A short delay. nanosleep is too coarse for one.
__device__ __forceinline__ void pause(uint32_t cycles) {
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < cycles) {
  }
}

}  // namespace ng::ptx
