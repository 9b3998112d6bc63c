// From a word of E2M1 codes to the tensor cores' pairs of 16-bit numbers, exactly.
//
// As in the portable kernels, the fields only move, and one packed multiplication by a raised scale
// leaves each element too small by `deficit`.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif

#include <cstdint>
#include <type_traits>

#include "cuda/common/widen.hpp"
#include "cuda/ptx/lop3.cuh"

namespace ng::sm90::nvfp4 {

NG_HOST_DEVICE constexpr float deficit(ng_dtype type) {
  return type == NG_BFLOAT16 ? portable::kNvfp4Bf16Deficit : portable::kNvfp4F16Deficit;
}

// What a scale is multiplied by.
NG_HOST_DEVICE constexpr float scale_gain(ng_dtype type) {
  return (type == NG_BFLOAT16 ? 0x1p126F : 0x1p14F) / deficit(type);
}

// The bits of `a` where `mask` is set, and else those of `b`. Written with operators, it would be
// folded into the masks that follow, and cost an instruction more for each of them.
NG_HOST_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  using ptx::kLopA, ptx::kLopB, ptx::kLopC;
  return ptx::lop3<(kLopA & kLopB) | (kLopC & ~kLopB)>(a, mask, b);
}

// Codes `pair` and `pair + 4`, which are 16 bits apart already. Two pairs share the work of moving
// signs and magnitudes apart, so all four take 11 instructions.
template <ng_dtype kType>
NG_HOST_DEVICE uint32_t widen_apart(uint32_t codes, int pair) {
  if constexpr (kType == NG_BFLOAT16) {
    const uint32_t two = pair < 2 ? select_bits(0x88008800, codes << 8, codes << 2)
                                  : select_bits(0x88008800, codes, codes >> 6);
    return (pair % 2 == 0 ? two << 4 : two) & 0x81C081C0;
  } else {
    const uint32_t two = pair % 2 == 0 ? select_bits(0x80808080, codes << 4, codes << 1)
                                       : select_bits(0x80808080, codes, codes >> 3);
    return (pair < 2 ? two << 8 : two) & 0x8E008E00;
  }
}

// The same pair of eight 16-bit elements.
NG_HOST_DEVICE uint32_t pair_apart(const uint32_t (&words)[4], int pair) {
  return ptx::prmt(words[pair / 2], words[pair / 2 + 2], pair % 2 == 0 ? 0x5410 : 0x7632);
}

// Byte `index` of each of four words.
NG_HOST_DEVICE uint32_t gather_bytes(const uint32_t (&words)[4], int index) {
  const uint32_t selector = 0x40 + 0x11 * index;
  return ptx::prmt(ptx::prmt(words[0], words[1], selector), ptx::prmt(words[2], words[3], selector),
                   0x5410);
}

#ifdef __CUDACC__

// The two scales in the low half of `codes`, whose signs are clear, times `scale_gain`.
template <ng_dtype kType>
__device__ __forceinline__ uint32_t widen_scales(uint32_t codes) {
  constexpr float kGain = scale_gain(kType);
  const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), __NV_E4M3);
  if constexpr (kType == NG_BFLOAT16) {
    const __nv_bfloat162 raised =
        __hmul2(__float22bfloat162_rn(__half22float2(scales)), __float2bfloat162_rn(kGain));
    return reinterpret_cast<const uint32_t&>(raised);
  } else {
    const __half2 raised = __hmul2(scales, __float2half2_rn(kGain));
    return reinterpret_cast<const uint32_t&>(raised);
  }
}

// Multiplies a pair by the low or the high one of two scales.
template <ng_dtype kType>
__device__ __forceinline__ uint32_t apply_scale(uint32_t pair, uint32_t scales, int which) {
  using Pair = std::conditional_t<kType == NG_BFLOAT16, __nv_bfloat162, __half2>;
  const Pair both = reinterpret_cast<const Pair&>(scales);
  const Pair scale = which == 0 ? Pair(both.x, both.x) : Pair(both.y, both.y);
  return portable::multiply_pairs<Pair>(pair, reinterpret_cast<const uint32_t&>(scale));
}

#endif

}  // namespace ng::sm90::nvfp4
