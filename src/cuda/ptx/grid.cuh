// Programmatic dependent launch. Before SM90 a grid starts after its predecessor, so these are
// empty.
#pragma once

namespace ng::ptx {

// Returns once the earlier grid is complete and its writes are visible. Every kernel executes it
// before it writes, and before it reads anything that an earlier kernel may write.
__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next grid start. It publishes nothing.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// What a kernel does first. Releasing the successor right after our own wait hides its launch.
__device__ __forceinline__ void follow_earlier_grid() {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
}

}  // namespace ng::ptx
