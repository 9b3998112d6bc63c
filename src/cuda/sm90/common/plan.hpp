// The host's side of the stream and tile loops, on which the other Hopper planners build.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "core/gemm_problem.hpp"
#include "core/grouping.hpp"
#include "core/kernel.hpp"
#include "cuda/sm90/common/schedule.hpp"

namespace ng::sm90 {

std::vector<Kernel<GemmProblem>> gemm_kernels();

// The clusters of this tuning that may run at once.
int cluster_capacity(const Variant& variant, const Tuning& tuning, const Target& target);

// The run-time configurations of a variant. Each one fits the device, and is worth considering for
// the problem.
std::vector<Tuning> tunings_for(const GemmProblem& problem, const Variant& variant,
                                const Target& target);

// The token tiles of a group that has any.
double group_tiles(const GemmProblem& problem, const Variant& variant);

// Of a launch's time, by which the planner ranks configurations.
double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target);

double estimate_ragged_us(const GemmProblem& problem, int cluster_size, const Target& target);

// Byte offsets in the caller's scratch. A grouped product's list of tiles comes first. The loops
// read FP32 scales in place, so most dense calls need nothing.
struct ScratchLayout {
  size_t x_scale = 0;  // Packed scales, unpacked.
  size_t w_scale = 0;
  size_t total = 0;
};

constexpr bool is_packed(const Matrix& scales) {
  return scales.dtype == NG_INT32 || scales.dtype == NG_UINT8;
}

// Of x's scales, and of w's.
constexpr std::pair<int64_t, int64_t> scale_cols(const GemmProblem& problem) {
  if (!problem.w.format.has_small_blocks()) return {problem.x_scale_cols(), problem.w_scale_cols()};
  return {ceil_div(problem.k, kSmallBlock), ceil_div(problem.k, kSmallBlock)};
}

// Whether each stage's UE8M0 scales of a weight row are one whole, aligned word.
inline bool has_scale_words(const GemmProblem& problem) {
  const Matrix& scales = problem.w.scales;
  return is_packed(scales) && problem.k % kStageRowBytes == 0 &&
         (scales.dtype == NG_INT32 || has_aligned_rows(scales, 4));
}

// The problem as a recipe's loader sees it. It copies words of scales as if they were FP32.
constexpr GemmProblem as_loaded(GemmProblem problem, const Recipe& recipe) {
  if (!recipe.reads_words) return problem;
  Matrix& scales = problem.w.scales;
  if (scales.dtype == NG_UINT8) {
    scales.group_stride /= 4;
    scales.row_stride /= 4;
  }
  scales.dtype = NG_FLOAT32;
  return problem;
}

// The number of separate matrices in an operand.
constexpr int64_t layers_of(const Matrix& matrix, const GemmProblem& problem) {
  return matrix.group_stride == 0 ? 1 : problem.grouping.groups;
}

constexpr ScratchLayout scratch_layout(const GemmProblem& problem, int tile_tokens) {
  const auto bytes = [&](const Matrix& scales, int64_t count) {
    return is_packed(scales) ? round_up(sizeof(float) * count * layers_of(scales, problem), 16) : 0;
  };
  const auto [x_cols, w_cols] = scale_cols(problem);
  ScratchLayout layout;
  layout.x_scale = tile_list_bytes(problem, tile_tokens);
  layout.w_scale = layout.x_scale + bytes(problem.x.scales, problem.m * x_cols);
  layout.total = layout.w_scale + bytes(problem.w.scales, problem.w_scale_rows() * w_cols);
  return layout;
}

// Launches what must come before a loop, and points `problem` at the results: FP32 copies of packed
// scales, and a grouping's list of tiles. With `zeroes_rows` it also fills the rows of no group.
Status prepare_inputs(GemmProblem& problem, int tile_tokens, bool zeroes_rows,
                      const Launch& launch);

// `variant` indexes kVariants.
Status launch_gemm(const GemmProblem& problem, size_t variant, const Tuning& tuning,
                   const Launch& launch);

}  // namespace ng::sm90
