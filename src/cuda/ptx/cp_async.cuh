// Asynchronous copies from global to shared memory, on SM80 and later.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Copies the first `bytes` of 16 past the L1 cache and writes zeros for the rest. Both addresses
// are aligned to 16 bytes; `shared` is one that `address_of` gives.
__device__ __forceinline__ void cp_async_16(uint32_t shared, const void* global, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

// The same for one aligned word.
__device__ __forceinline__ void cp_async_4(uint32_t shared, const void* global, int bytes = 4) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared), "l"(global), "r"(bytes)
               : "memory");
}

// Closes a group of this thread's copies. A group may be empty.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until no more than this thread's latest kPending groups are unfinished. Other threads see
// the data after a barrier.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Copies 16 bytes, or writes as many zeros, in fewer instructions than a size takes.
__device__ __forceinline__ void cp_async_16_or_zeros(uint32_t shared, const void* global,
                                                     bool zeros) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, p;\n}" ::
          "r"(shared),
      "l"(global), "r"(static_cast<uint32_t>(zeros))
      : "memory");
}

}  // namespace ng::ptx
