// Rounding to the 16-bit output types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "narrowgemm/base.h"

namespace ng {

// Rounds two sums into a word.
template <ng_dtype kType>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (kType == NG_FLOAT16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

}  // namespace ng
