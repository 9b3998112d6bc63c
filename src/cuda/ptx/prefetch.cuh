// A prefetch gives a thread no value, and L2 is coherent, so it is safe before the PDL wait.
#pragma once

namespace ng::ptx {

__device__ __forceinline__ void prefetch_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

// For a multiple of 16 bytes that starts at one. Before SM90 it does nothing.
__device__ __forceinline__ void prefetch_bulk_l2([[maybe_unused]] const void* global,
                                                 [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(global), "r"(bytes));
#endif
}

}  // namespace ng::ptx
