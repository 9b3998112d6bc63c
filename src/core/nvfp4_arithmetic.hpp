// The arithmetic of NVFP4 quantisation, which gives the same bits on the host and on the device.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/nvfp4_problem.hpp"
#include "core/quant_arithmetic.hpp"

namespace ng {

// The bits of 2^23, where an FP32 number's last place is 1.
inline constexpr uint32_t kIntegerAnchor = 0x4B000000;

// kIntegerAnchor plus the E2M1 code nearest to the magnitude of value * factor; NaN gives 6's.
//
// As a function of the magnitude v, the code is the least of 2v, v + 2, v/2 + 4 and 7. Adding the
// anchor rounds each of these once, to even, and rounding does not change which is the least.
NG_HOST_DEVICE uint32_t anchored_e2m1(float value, float factor) {
#ifdef __CUDA_ARCH__
  const float v = fabsf(__fmul_rn(value, factor));
#else
  const float v = fabsf(value * factor);
#endif
  const uint32_t low = float_to_bits(v * 2 + 0x1p23F);
  const uint32_t middle = float_to_bits(v + (0x1p23F + 2));
  const uint32_t high = float_to_bits(v * 0.5F + (0x1p23F + 4));
  return std::min(std::min(low, middle), std::min(high, kIntegerAnchor + 7));
}

// The sign is that of `value`, since a factor is never negative.
NG_HOST_DEVICE uint32_t scaled_to_e2m1(float value, float factor) {
  return (anchored_e2m1(value, factor) & 7) | (float_to_bits(value) >> 28 & 8);
}

// From the largest magnitude of a block to its scale, and from that to its elements' factor.
class Nvfp4Scaler {
 public:
  NG_HOST_DEVICE explicit Nvfp4Scaler(float global_scale)
      : sixth_(global_scale * (1.0F / 6)), inverse_(1 / global_scale) {}

  // Zeros get 0 even under an infinite global scale, and a negative one gives NaN.
  NG_HOST_DEVICE uint8_t scale(uint32_t amax_bits) const {
    const uint32_t code = float_to_e4m3(bits_to_float(amax_bits) * sixth_);
    return static_cast<uint8_t>(detail::choose(amax_bits == 0, 0, std::min(code, 0x7FU)));
  }

  NG_HOST_DEVICE float factor(uint8_t scale) const {
    // A divisor of 0 would send the GPU down the slow path of its division.
    const uint32_t step = float_to_bits(e4m3_to_float(scale) * inverse_);
    const float divisor = bits_to_float(detail::choose(scale == 0, float_to_bits(1), step));
    return bits_to_float(detail::choose(scale == 0, 0, float_to_bits(1 / divisor)));
  }

 private:
  float sixth_;
  float inverse_;
};

namespace detail {

NG_HOST_DEVICE uint8_t quantize_block(const Nvfp4Problem& problem, int64_t group, int64_t row,
                                      int64_t block) {
  float values[kNvfp4Block];
  uint32_t amax = 0;
  for (int i = 0; i < kNvfp4Block; ++i) {
    values[i] = load_float(problem.values, group, row, block * kNvfp4Block + i);
    amax = std::max(amax, magnitude_bits(values[i]));
  }
  const Nvfp4Scaler scaler(problem.global_scale_of(group, row));
  const uint8_t scale = scaler.scale(amax);
  const float factor = scaler.factor(scale);
  for (int i = 0; i < kNvfp4Block; i += 2) {
    *problem.codes.at<uint8_t>(group, row, (block * kNvfp4Block + i) / 2) = static_cast<uint8_t>(
        scaled_to_e2m1(values[i], factor) | scaled_to_e2m1(values[i + 1], factor) << 4);
  }
  return scale;
}

NG_HOST_DEVICE void dequantize_block(const Nvfp4Problem& problem, int64_t group, int64_t row,
                                     int64_t block) {
  const float scale = nvfp4_scale_to_float(*problem.scale_of(group, row, block));
  const float global_scale = problem.global_scale_of(group, row);
  for (int64_t k = block * kNvfp4Block; k < (block + 1) * kNvfp4Block; ++k) {
    const float value = load_e2m1(problem.codes, group, row, k) * scale / global_scale;
    store_float(problem.values, group, row, k, value);
  }
}

}  // namespace detail

// Does the problem's task for one of its visited blocks, element by element.
NG_HOST_DEVICE void visit_block(const Nvfp4Problem& problem, int64_t group, int64_t row,
                                int64_t block) {
  if (problem.task == Nvfp4Task::kDequantize) {
    detail::dequantize_block(problem, group, row, block);
    return;
  }
  uint8_t scale = 0;
  if (row < problem.rows && block < problem.blocks) {
    scale = problem.task == Nvfp4Task::kQuantize
                ? detail::quantize_block(problem, group, row, block)
                : *scale_address(problem.source_scale, problem.source_layout, group, row, block);
  }
  *problem.scale_of(group, row, block) = scale;
}

}  // namespace ng
