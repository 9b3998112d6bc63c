// Values, addresses, loads and stores that the compiler should leave as they are written.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Hides how a value was made. Constants that are added to it then stay immediate offsets, where the
// compiler would fold each into the value's own terms.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// To and from the 32-bit addresses by which instructions name shared memory.
__device__ __forceinline__ uint32_t address_of(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// These are volatile, so they stay ahead of one another and of a branch. A plain load sinks to its
// first use, which then waits for it.
__device__ __forceinline__ float ld_global(const float* global) {
  float value;
  asm volatile("ld.volatile.global.f32 %0, [%1];" : "=f"(value) : "l"(global) : "memory");
  return value;
}

__device__ __forceinline__ void ld_shared(uint32_t& word, uint32_t shared) {
  asm volatile("ld.volatile.shared.b32 %0, [%1];" : "=r"(word) : "r"(shared) : "memory");
}

__device__ __forceinline__ void ld_shared(uint32_t (&words)[2], uint32_t shared) {
  asm volatile("ld.volatile.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(shared)
               : "memory");
}

__device__ __forceinline__ void ld_shared(uint32_t (&words)[4], uint32_t shared) {
  asm volatile("ld.volatile.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared)
               : "memory");
}

// Under an `if`, the arithmetic before a store would move into a branch with it.
__device__ __forceinline__ void st_global_if(bool wanted, void* global, uint2 value) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.v2.b32 [%1], {%2, %3};\n}"
               :
               : "r"(uint32_t{wanted}), "l"(global), "r"(value.x), "r"(value.y)
               : "memory");
}

__device__ __forceinline__ void st_global_if(bool wanted, void* global, float4 value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p st.global.v4.f32 [%1], {%2, %3, %4, %5};\n}"
      :
      : "r"(uint32_t{wanted}), "l"(global), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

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
