// Which scales apply to which part of a sum.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "core/gemm_problem.hpp"

namespace ng {

// `load_scale`, also for the UE8M0 bytes that small blocks may have.
NG_HOST_DEVICE float load_span_scale(const Matrix& scales, int64_t group, int64_t row,
                                     int64_t block) {
  return scales.dtype == NG_UINT8 ? ue8m0_to_float(*scales.at<uint8_t>(group, row, block))
                                  : load_scale(scales, group, row, block);
}

// For a problem whose block scales, if it has any, cover kBlock of K. Those of x may cover more.
template <int kBlock>
struct BlockScales {
  // K is summed in spans over which no scale changes. Each span's sum is scaled, then accumulated.
  NG_HOST_DEVICE static constexpr int span(const GemmProblem& problem) {
    return kBlock == kSmallBlock || problem.w.k_offset == 0 ? kBlock : kBlock / 2;
  }

  // The scale of x[group, row, k], or 1 if there is none.
  NG_HOST_DEVICE static float of_x(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
    const Format& format = problem.x.format;
    if (!format.scales_spans()) return 1;
    const bool small = kBlock == kSmallBlock && format.has_small_blocks();
    const int64_t block = small ? k / kSmallBlock : k / kScaleBlock;
    return load_span_scale(problem.x.scales, group, row, block);
  }

  // Likewise of w[group, row, k].
  NG_HOST_DEVICE static float of_w(const GemmProblem& problem, int64_t group, int64_t row,
                                   int64_t k) {
    if (!problem.w.format.scales_spans()) return 1;
    return load_span_scale(problem.w.scales, group, problem.w.scale_row_in<kBlock>(row),
                           (k + problem.w.k_offset) / kBlock);
  }
};

NG_HOST_DEVICE constexpr bool has_small_blocks(const GemmProblem& problem) {
  return problem.x.format.has_small_blocks();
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
