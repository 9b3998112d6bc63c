// Programmatic dependent launch. Before SM90 a grid starts after its predecessor, so these are
// empty.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Every kernel's last parameter, which `launch_kernel` supplies. Unless the user has turned
// dependent launch on, another library's grid must not start early: it may read our output before
// its own wait.
struct Successor {
  uint32_t starts_early;

  __device__ Successor only_if(bool wanted) const { return {wanted ? starts_early : 0}; }
};

// Returns once the earlier grid is complete and its writes are visible. Every kernel executes it
// before it writes, and before it reads anything that an earlier kernel may write. That grid may
// run for any time, so a thread also executes it before any wait that traps.
__device__ __forceinline__ void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// What a kernel does first. Releasing the successor right after our own wait hides its launch, and
// publishes nothing.
__device__ __forceinline__ void follow_earlier_grid([[maybe_unused]] Successor successor) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      "setp.ne.u32 p, %0, 0;\n"
      "griddepcontrol.wait;\n"
      "@p griddepcontrol.launch_dependents;\n"
      "}" ::"r"(successor.starts_early)
      : "memory");
#endif
}

}  // namespace ng::ptx
