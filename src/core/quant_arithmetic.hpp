// The arithmetic of FP8 quantisation, which gives the same bits on the host and on the device.
//
// A block's amax is the integer maximum of `magnitude_bits`, `scale_from_amax` turns that into its
// scale, and a code is `float_to_e4m3` of `scaled_value` or, faster on a GPU, of `Scaler`'s result.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/formats.hpp"
#include "narrowgemm/quantize.h"

namespace ng {

// These order as the magnitudes do, with NaN above infinity, so a maximum cannot drop a NaN.
NG_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return float_to_bits(value) & detail::kMagnitude;
}

// The least power of two from 2^-126 to 2^127 that is at least a positive value, if there is one.
NG_HOST_DEVICE float ceil_to_power_of_two(float value) {
  const uint32_t exponent = (magnitude_bits(value) + 0x7FFFFF) >> 23;
  return bits_to_float((exponent < 254 ? exponent : 254) << 23);
}

NG_HOST_DEVICE float scale_from_amax(uint32_t amax_bits, ng_scale_rule rule, bool power_of_two) {
  constexpr float kAmaxFloor = 1e-4F;
  const float amax = bits_to_float(amax_bits);
  float scale = rule == NG_SCALE_FLOORED_AMAX
                    ? (amax < kAmaxFloor ? kAmaxFloor : amax) * (1 / kE4m3Max)
                    : amax / kE4m3Max;
  if (scale == 0) scale = 1;
  // Processors differ in which NaN their arithmetic returns.
  if (amax_bits > detail::kInfinity) scale = bits_to_float(detail::kQuietNan);
  return power_of_two ? ceil_to_power_of_two(scale) : scale;
}

// The definition of the value that is rounded to a code.
NG_HOST_DEVICE float scaled_value(float value, float scale, ng_scale_rule rule) {
  return rule == NG_SCALE_FLOORED_AMAX ? value * (1 / scale) : value / scale;
}

// Reaches the codes of `scaled_value` with one division for each scale, and none for each element.
//
// `divide` multiplies by the reciprocal and corrects the product with its remainder. Before its
// last rounding the result is within 2^-46 of the quotient, relatively, so its code could differ
// only for the three values around each product of the scale and a midpoint between two codes.
// A test tries all of those, for every mantissa of the scale.
class Scaler {
 public:
  NG_HOST_DEVICE explicit Scaler(float scale) {
    // Extreme scales are moved towards 1, or the reciprocal or the remainder would leave the normal
    // range. The sign moves too, since a negative divisor would lose the sign of a zero.
    const float magnitude = fabsf(scale);
    const float shift = magnitude < 0x1p-64F ? 0x1p64F : magnitude > 0x1p64F ? 0x1p-64F : 1;
    shift_ = copysignf(shift, scale);
    reciprocal_ = 1 / (magnitude * shift);
    // An infinite scale needs no correction, and would turn it into NaN.
    divisor_ = reciprocal_ == 0 ? 0 : magnitude * shift;
  }

  // For a scale computed from the value's own block, which keeps the quotient from overflowing.
  NG_HOST_DEVICE float divide(float value) const {
    const float dividend = value * shift_;
    const float estimate = dividend * reciprocal_;
    return fmaf(-fmaf(estimate, divisor_, -dividend), reciprocal_, estimate);
  }

  // For any scale and any value.
  NG_HOST_DEVICE float divide_any(float value) const {
    const float estimate = value * shift_ * reciprocal_;
    return fabsf(estimate) < 2 * kE4m3Max ? divide(value) : estimate;
  }

  // value * (1 / scale), for a computed scale where `product_suffices`.
  NG_HOST_DEVICE float multiply(float value) const { return value * (shift_ * reciprocal_); }

  NG_HOST_DEVICE static bool product_suffices(ng_scale_rule rule, bool power_of_two) {
    return rule == NG_SCALE_FLOORED_AMAX || power_of_two;
  }

 private:
  float shift_;
  float reciprocal_;
  float divisor_;
};

}  // namespace ng
