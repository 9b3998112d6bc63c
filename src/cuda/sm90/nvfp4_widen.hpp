// From a word of E2M1 codes to wgmma's pairs of 16-bit numbers, exactly.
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

#include "cuda/portable/widen.hpp"

namespace ng::sm90::nvfp4 {

NG_HOST_DEVICE constexpr float deficit(ng_dtype type) {
  return type == NG_BFLOAT16 ? portable::kNvfp4Bf16Deficit : portable::kNvfp4F16Deficit;
}

// What a scale is multiplied by.
NG_HOST_DEVICE constexpr float scale_gain(ng_dtype type) {
  return (type == NG_BFLOAT16 ? 0x1p126F : 0x1p14F) / deficit(type);
}

// Codes `pair` and `pair + 4`, which are 16 bits apart already.
template <ng_dtype kType>
NG_HOST_DEVICE uint32_t widen_apart(uint32_t codes, int pair) {
  if constexpr (kType == NG_BFLOAT16) {
    // The product holds two copies of each code: one for the sign, and one for the rest.
    const uint32_t bytes = pair < 2 ? codes : codes >> 8;
    return (pair % 2 == 0 ? (bytes & 0x000F000F) * 0x1040 : (bytes & 0x00F000F0) * 0x0104) &
           0x81C081C0;
  } else {
    const uint32_t high_bytes = pair % 2 == 0 ? (codes & 0x07070707) * 2 + (codes & 0x08080808) * 16
                                              : (codes >> 3 & 0x0E0E0E0E) | (codes & 0x80808080);
    return pair < 2 ? ptx::prmt(high_bytes, 0, 0x2404) : high_bytes & 0xFF00FF00;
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
    return ptx::prmt(__float_as_uint(__low2float(scales) * kGain),
                     __float_as_uint(__high2float(scales) * kGain), 0x7632);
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
