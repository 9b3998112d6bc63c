// A block's 16 numbered barriers. Whole warps use them, and `kWarps` counts those that take part.
#pragma once

#include <cstdint>

namespace ng::ptx {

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

}  // namespace ng::ptx
