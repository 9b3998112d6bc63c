// Conversions between FP32 and the narrow formats, for host and device.
//
// Widening is exact. Narrowing rounds to nearest even and gives the same bits everywhere: a NaN
// becomes the code with every bit set but the sign, as it does in the GPU's instructions.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

#include "core/arithmetic.hpp"
#include "core/matrix.hpp"

namespace ng {

inline constexpr float kE4m3Max = 448.0F;

NG_HOST_DEVICE uint32_t float_to_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

NG_HOST_DEVICE float bits_to_float(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

namespace detail {

inline constexpr uint32_t kMagnitude = 0x7FFFFFFF;
inline constexpr uint32_t kInfinity = 0x7F800000;
inline constexpr uint32_t kQuietNan = 0x7FC00000;

// With `?:`, GCC moves floating-point work into a branch and then cannot vectorise the loop.
NG_HOST_DEVICE uint32_t choose(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (if_true & mask) | (if_false & ~mask);
}

// The FP32 bits of a finite code without its sign. No step has a subnormal FP32 value, so the
// result is the same on a thread that flushes those to zero.
template <uint32_t kMantissaBits, uint32_t kBias>
NG_HOST_DEVICE uint32_t widen_magnitude(uint32_t code) {
  const float unit = bits_to_float((128 - kBias - kMantissaBits) << 23);
  const uint32_t subnormal = float_to_bits(static_cast<float>(static_cast<int32_t>(code)) * unit);
  const uint32_t normal = (code << (23 - kMantissaBits)) + ((127 - kBias) << 23);
  return choose(code >> kMantissaBits == 0, subnormal, normal);
}

// The code nearest to FP32 bits without their sign, as if the format had no largest value.
template <uint32_t kMantissaBits, uint32_t kBias>
NG_HOST_DEVICE uint32_t narrow_magnitude(uint32_t bits) {
  constexpr uint32_t kDropped = 23 - kMantissaBits;
  constexpr uint32_t kLeastNormal = (128 - kBias) << 23;
  // The adder rounds a subnormal for us, given an addend whose last place is the format's.
  constexpr uint32_t kAnchor = kLeastNormal + (kDropped << 23);
  const uint32_t subnormal = float_to_bits(bits_to_float(bits) + bits_to_float(kAnchor)) - kAnchor;
  const uint32_t half = (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  const uint32_t normal = (bits + half - ((127 - kBias) << 23)) >> kDropped;
  return choose(bits < kLeastNormal, subnormal, normal);
}

}  // namespace detail

NG_HOST_DEVICE float e4m3_to_float(uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)));
#else
  const uint32_t magnitude = code & 0x7FU;
  const uint32_t finite = detail::widen_magnitude<3, 7>(magnitude);
  const uint32_t sign = (code & 0x80U) << 24;
  return bits_to_float(sign | detail::choose(magnitude == 0x7F, detail::kQuietNan, finite));
#endif
}

// Saturates at +-448, infinities included.
NG_HOST_DEVICE uint8_t float_to_e4m3(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
  const uint32_t bits = float_to_bits(value);
  const uint32_t magnitude = bits & detail::kMagnitude;
  const uint32_t nearest = detail::narrow_magnitude<3, 7>(magnitude);
  const uint32_t code = (bits >> 24 & 0x80) | (nearest < 0x7E ? nearest : 0x7E);
  return static_cast<uint8_t>(magnitude > detail::kInfinity ? 0x7F : code);
#endif
}

NG_HOST_DEVICE float bf16_to_float(uint16_t code) { return bits_to_float(uint32_t{code} << 16); }

NG_HOST_DEVICE uint16_t float_to_bf16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  const uint32_t bits = float_to_bits(value);
  const uint32_t code = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return static_cast<uint16_t>((bits & detail::kMagnitude) > detail::kInfinity ? 0x7FFF : code);
#endif
}

NG_HOST_DEVICE float f16_to_float(uint16_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(code));
#else
  const uint32_t magnitude = code & 0x7FFFU;
  const uint32_t finite = detail::widen_magnitude<10, 15>(magnitude);
  const uint32_t special = magnitude == 0x7C00 ? detail::kInfinity : detail::kQuietNan;
  const uint32_t sign = (code & 0x8000U) << 16;
  return bits_to_float(sign | detail::choose(magnitude < 0x7C00, finite, special));
#endif
}

NG_HOST_DEVICE uint16_t float_to_f16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t bits = float_to_bits(value);
  const uint32_t magnitude = bits & detail::kMagnitude;
  const uint32_t nearest = detail::narrow_magnitude<10, 15>(magnitude);
  const uint32_t code = (bits >> 16 & 0x8000) | (nearest < 0x7C00 ? nearest : 0x7C00);
  return static_cast<uint16_t>(magnitude > detail::kInfinity ? 0x7FFF : code);
#endif
}

// Two codes at once, the first in the low bits. FP16 holds every E4M3 value.
NG_HOST_DEVICE uint32_t e4m3x2_to_f16x2(uint16_t codes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return pair.x | uint32_t{pair.y} << 16;
#else
  const uint32_t low = float_to_f16(e4m3_to_float(static_cast<uint8_t>(codes)));
  const uint32_t high = float_to_f16(e4m3_to_float(static_cast<uint8_t>(codes >> 8)));
  return low | high << 16;
#endif
}

// 2^(code - 127), so 0 is an FP32 subnormal and not zero. 255 is NaN.
NG_HOST_DEVICE float ue8m0_to_float(uint8_t code) {
  return bits_to_float(uint32_t{code} << 23 | (code == 0 || code == 255 ? 1U << 22 : 0));
}

// An element of a FLOAT32, FLOAT16, BFLOAT16 or FLOAT8_E4M3 matrix.
NG_HOST_DEVICE float load_float(const Matrix& matrix, int64_t group, int64_t row, int64_t col) {
  switch (matrix.dtype) {
    case NG_FLOAT32:
      return *matrix.at<float>(group, row, col);
    case NG_FLOAT16:
      return f16_to_float(*matrix.at<uint16_t>(group, row, col));
    case NG_BFLOAT16:
      return bf16_to_float(*matrix.at<uint16_t>(group, row, col));
    default:
      return e4m3_to_float(*matrix.at<uint8_t>(group, row, col));
  }
}

NG_HOST_DEVICE void store_float(const Matrix& matrix, int64_t group, int64_t row, int64_t col,
                                float value) {
  switch (matrix.dtype) {
    case NG_FLOAT32:
      *matrix.at<float>(group, row, col) = value;
      break;
    case NG_FLOAT16:
      *matrix.at<uint16_t>(group, row, col) = float_to_f16(value);
      break;
    case NG_BFLOAT16:
      *matrix.at<uint16_t>(group, row, col) = float_to_bf16(value);
      break;
    default:
      *matrix.at<uint8_t>(group, row, col) = float_to_e4m3(value);
  }
}

// A scale from a FLOAT32 matrix, or from INT32 words of four UE8M0 bytes, lowest first.
NG_HOST_DEVICE float load_scale(const Matrix& scales, int64_t group, int64_t row, int64_t k_block) {
  if (scales.dtype == NG_FLOAT32) return *scales.at<float>(group, row, k_block);
  const uint32_t word = *scales.at<uint32_t>(group, row, k_block >> 2);
  return ue8m0_to_float(static_cast<uint8_t>(word >> (k_block & 3) * 8));
}

}  // namespace ng
