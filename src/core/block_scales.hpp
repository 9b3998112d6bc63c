// Which scales apply to which part of a sum.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/gemm_problem.hpp"

namespace ng {

// For a problem whose block scales, if it has any, cover kBlock of K.
template <int kBlock>
struct BlockScales {
  // K is summed in spans over which no scale changes. Each span's sum is scaled, then accumulated.
  NG_HOST_DEVICE static constexpr int span(const GemmProblem& problem) {
    return kBlock == kSmallBlock || problem.w.k_offset == 0 ? kBlock : kBlock / 2;
  }

  // The scale of x[group, row, k], or 1 if there is none.
  NG_HOST_DEVICE static float of_x(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
    if (problem.w.format.scale_cols != kBlock) return 1;
    return load_scale(problem.x.scales, group, row, k / kBlock);
  }

  // Likewise of w[group, row, k].
  NG_HOST_DEVICE static float of_w(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
    if (problem.w.format.scale_cols != kBlock) return 1;
    return load_scale(problem.w.scales, group, problem.w.scale_row_in<kBlock>(row),
                      (k + problem.w.k_offset) / kBlock);
  }
};

NG_HOST_DEVICE constexpr bool has_small_blocks(const GemmProblem& problem) {
  return problem.w.format.scale_cols == kSmallBlock;
}

// The same three, for any problem.
NG_HOST_DEVICE constexpr int scale_span(const GemmProblem& problem) {
  return has_small_blocks(problem) ? kSmallBlock : BlockScales<kScaleBlock>::span(problem);
}

NG_HOST_DEVICE float x_block_scale(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
  return has_small_blocks(problem) ? BlockScales<kSmallBlock>::of_x(problem, group, row, k)
                                   : BlockScales<kScaleBlock>::of_x(problem, group, row, k);
}

NG_HOST_DEVICE float w_block_scale(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
  return has_small_blocks(problem) ? BlockScales<kSmallBlock>::of_w(problem, group, row, k)
                                   : BlockScales<kScaleBlock>::of_w(problem, group, row, k);
}

}  // namespace ng
