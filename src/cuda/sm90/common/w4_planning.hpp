// What the planners of both NVFP4 loops share.
#pragma once

#include "core/kernel.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/common/scratch.hpp"

namespace ng::sm90::nvfp4 {

inline bool has_aligned_words(const Matrix& scales) {
  return is_aligned(scales.data, 4) && scales.row_stride % 4 == 0 && scales.group_stride % 4 == 0;
}

inline const char* operand_refusal(const GemmProblem& problem) {
  if (problem.k == 0) return "K is 0";
  const int64_t x_cols = problem.x.format.stored_cols(problem.k);
  if (const char* reason = row_refusal(problem, x_cols, problem.k / 2)) return reason;
  if (!has_aligned_words(problem.w.scales)) {
    return "layout: w_scale and its rows must start at multiples of 4 bytes";
  }
  return nullptr;
}

inline double traffic_us(double bytes, const DeviceInfo& device) {
  return bytes / (900.0 * device.memory_gb_per_s);
}

// The time of `compute_us` of work while the weights are read `times` over. The two overlap, but
// not wholly.
inline double with_weights_read(double compute_us, double times, const GemmProblem& problem,
                                const DeviceInfo& device) {
  const double elements = static_cast<double>(layers_of(problem.w.codes, problem) * problem.n) *
                          static_cast<double>(problem.k);
  return blend(4, {compute_us, traffic_us(times * elements * 9 / 16, device)});
}

constexpr const char* name_of(const Format& x) {
  if (x.packed()) return "fp4";
  return x == formats::kBf16 ? "bf16" : "fp16";
}

constexpr const char* formats_of(const Format& x) {
  if (x.packed()) return "NVFP4 w; NVFP4 x";
  return x == formats::kBf16 ? "NVFP4 w; BF16 x" : "NVFP4 w; FP16 x";
}

inline GemmSupport support_of(const Format& x) {
  return {.x = {x},
          .w = {formats::kNvfp4},
          .groupings = {GroupLayout::kDense, GroupLayout::kBatch},
          .addend = false};
}

}  // namespace ng::sm90::nvfp4
