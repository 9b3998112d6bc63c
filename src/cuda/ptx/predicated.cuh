// A load that stays in flight. Under an `if`, the compiler may load into other registers and move
// the result, which waits for it.
#pragma once

#include <cstdint>

namespace ng::ptx {

// Four words from an address that is aligned to 16 bytes. Unless `wanted`, they keep their values.
__device__ __forceinline__ void ld_global_if(bool wanted, uint32_t* words, const void* global) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %4, 0;\n@p ld.global.v4.b32 {%0, %1, %2, %3}, [%5];\n}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "r"(uint32_t{wanted}), "l"(global)
      : "memory");
}

__device__ __forceinline__ void ld_global_if(bool wanted, float& value, const float* global) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p ld.global.f32 %0, [%2];\n}"
               : "+f"(value)
               : "r"(uint32_t{wanted}), "l"(global)
               : "memory");
}

}  // namespace ng::ptx
