// The host's side of the stream and tile loops, on which the other Hopper planners build.
#pragma once

#include <cstddef>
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

constexpr bool is_packed(const Matrix& scales) { return scales.dtype == NG_INT32; }

// The number of separate matrices in an operand.
constexpr int64_t layers_of(const Matrix& matrix, const GemmProblem& problem) {
  return matrix.group_stride == 0 ? 1 : problem.grouping.groups;
}

constexpr ScratchLayout scratch_layout(const GemmProblem& problem, int tile_tokens) {
  const auto bytes = [&](const Matrix& scales, int64_t count) {
    return is_packed(scales) ? round_up(sizeof(float) * count * layers_of(scales, problem), 16) : 0;
  };
  ScratchLayout layout;
  layout.x_scale = tile_list_bytes(problem, tile_tokens);
  layout.w_scale = layout.x_scale + bytes(problem.x.scales, problem.m * problem.x_scale_cols());
  layout.total =
      layout.w_scale + bytes(problem.w.scales, problem.w_scale_rows() * problem.w_scale_cols());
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
