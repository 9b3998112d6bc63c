// What the weight decoders share. A decoder turns packed words and scales into the tensor cores'
// pairs of 16-bit numbers, exactly, and the host can run it.
//
// A code's fields only move, so its exponent keeps the narrow bias. Each pair is therefore too
// small by the decoder's `kDeficit`, a power of two that the GEMM takes out of its finished sums.
// `kFoldsScale` says whether the pairs include the scale, or it must multiply each partial sum.
// With `kMayExceed`, a scale may be too large to fold in one multiplication.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>

#include "core/formats.hpp"
#include "narrowgemm/matmul.h"

namespace ng::decode {

// From a 4-bit format to `kType`. The format's header defines it.
template <ng_format kFormat, ng_dtype kType>
struct Decoder;

// Sixteen consecutive elements of a row.
struct Run {
  uint32_t pairs[8];
};

// Of a pair in FP16.
NG_HOST_DEVICE uint32_t as_bf16(uint32_t pair) {
  const float low = f16_to_float(static_cast<uint16_t>(pair));
  const float high = f16_to_float(static_cast<uint16_t>(pair >> 16));
#ifdef __CUDA_ARCH__
  const __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(both);
#else
  return float_to_bf16(low) | uint32_t{float_to_bf16(high)} << 16;
#endif
}

// The host's model of an instruction on pairs.
template <ng_dtype kType, class Operation>
uint32_t by_halves(uint32_t a, uint32_t b, Operation operation) {
  const auto half = [&](int shift) -> uint32_t {
    const auto x = static_cast<uint16_t>(a >> shift);
    const auto y = static_cast<uint16_t>(b >> shift);
    return kType == NG_BFLOAT16 ? float_to_bf16(operation(bf16_to_float(x), bf16_to_float(y)))
                                : float_to_f16(operation(f16_to_float(x), f16_to_float(y)));
  };
  return half(0) | half(16) << 16;
}

template <ng_dtype kType>
NG_HOST_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  using Pair = std::conditional_t<kType == NG_BFLOAT16, __nv_bfloat162, __half2>;
  const Pair product = __hmul2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(product);
#else
  return by_halves<kType>(a, b, std::multiplies{});
#endif
}

template <ng_dtype kType>
NG_HOST_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  using Pair = std::conditional_t<kType == NG_BFLOAT16, __nv_bfloat162, __half2>;
  const Pair difference = __hsub2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(difference);
#else
  return by_halves<kType>(a, b, std::minus{});
#endif
}

// Multiplies a pair by the low or the high one of two scales.
template <ng_dtype kType>
NG_HOST_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t scales, int which) {
#ifdef __CUDA_ARCH__
  // In this form the choice is part of the multiplication.
  const __half2 both = reinterpret_cast<const __half2&>(scales);
  const __half2 scale = which == 0 ? __half2(both.x, both.x) : __half2(both.y, both.y);
  return multiply_pairs<kType>(pair, reinterpret_cast<const uint32_t&>(scale));
#else
  return multiply_pairs<kType>(pair, (scales >> 16 * which & 0xFFFF) * 0x10001);
#endif
}

}  // namespace ng::decode
