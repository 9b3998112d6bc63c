// The quantiser's arithmetic in half of its instructions, for 16-bit values of ordinary size.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/formats.hpp"

namespace ng::sm90::layer {

// It gives the scale of `scale_from_amax`, and the codes of `scaled_value` but for the sign of a
// zero. The reciprocal is kept in two terms, whose sum is within 2^-44 of the true one. A test
// tries every pair of mantissas, with every estimate of the reciprocal that is within 2 ulps.
class ShortScaler {
 public:
  NG_HOST_DEVICE static bool takes(uint32_t amax_bits) {
    constexpr uint32_t kLeast = (127 - 50) << 23;
    constexpr uint32_t kRange = 100 << 23;
    return amax_bits == 0 || amax_bits - kLeast < kRange;
  }

  NG_HOST_DEVICE static float scale_of(float amax) {
    constexpr float kInverse = 1 / kE4m3Max;
    const float estimate = amax * kInverse;
    return amax == 0 ? 1 : fmaf(fmaf(-estimate, kE4m3Max, amax), kInverse, estimate);
  }

  NG_HOST_DEVICE ShortScaler(float scale, float reciprocal)
      : high_(reciprocal), low_(fmaf(-scale, reciprocal, 1) * reciprocal) {}

  NG_HOST_DEVICE float divide(float value) const { return fmaf(value, high_, value * low_); }

 private:
  float high_;
  float low_;
};

}  // namespace ng::sm90::layer
