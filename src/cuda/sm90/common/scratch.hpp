// What the Hopper loops keep in the caller's scratch.
#pragma once

#include <cstddef>

#include "core/gemm_problem.hpp"
#include "core/grouping.hpp"

namespace ng::sm90 {

// Byte offsets. A grouped product's list of tiles comes first. The loops read FP32 scales in place,
// so most dense calls need nothing.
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

}  // namespace ng::sm90
