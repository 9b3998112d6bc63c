// Which scales apply to which part of a sum.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/gemm_problem.hpp"

namespace ng {

// K is summed in spans over which no scale changes. Each span's sum is scaled, then accumulated.
NG_HOST_DEVICE constexpr int scale_span(const GemmProblem& problem) {
  return problem.w.k_offset == 0 ? kScaleBlock : kScaleBlock / 2;
}

// The block scale of x[group, row, k], or 1 if the problem has no block scales.
NG_HOST_DEVICE float x_block_scale(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
  if (!problem.w.format.scales_spans()) return 1;
  return load_scale(problem.x.scales, group, row, k / kScaleBlock);
}

// Likewise of w[group, row, k].
NG_HOST_DEVICE float w_block_scale(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
  if (!problem.w.format.scales_spans()) return 1;
  return load_scale(problem.w.scales, group, problem.w.scale_row(row),
                    (k + problem.w.k_offset) / kScaleBlock);
}

}  // namespace ng
