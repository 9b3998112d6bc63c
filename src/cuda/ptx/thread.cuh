// The thread's number.
#pragma once

namespace ng::ptx {

// threadIdx.x, read anew each time. What is derived from it then stays inside a loop, where the
// compiler would otherwise compute it in front and hold it in registers throughout.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

}  // namespace ng::ptx
