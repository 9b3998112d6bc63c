// The thread's number, and what the compiler knows of values that come from it.
#pragma once

namespace ng::ptx {

// threadIdx.x, read anew each time. What is derived from it then stays inside a loop, where the
// compiler would otherwise compute it in front and hold it in registers throughout.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The shuffle shows the compiler that the whole warp holds one value.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

}  // namespace ng::ptx
