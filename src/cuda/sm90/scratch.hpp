// What the Hopper loops keep in the caller's scratch.
#pragma once

#include <cstddef>

#include "core/gemm_problem.hpp"

namespace ng::sm90 {

// Byte offsets. The loops read FP32 scales in place, so most calls need nothing.
struct ScratchLayout {
  size_t x_scale = 0;  // Packed scales, unpacked.
  size_t w_scale = 0;
  size_t total = 0;
};

constexpr bool is_packed(const Matrix& scales) { return scales.dtype == NG_INT32; }

constexpr ScratchLayout scratch_layout(const GemmProblem& problem) {
  const auto bytes = [](const Matrix& scales, int64_t count) {
    return is_packed(scales) ? round_up(sizeof(float) * count, 16) : 0;
  };
  ScratchLayout layout;
  layout.w_scale = layout.x_scale + bytes(problem.x_scale, problem.m * problem.x_scale_cols());
  layout.total =
      layout.w_scale + bytes(problem.w_scale, problem.w_scale_rows() * problem.w_scale_cols());
  return layout;
}

}  // namespace ng::sm90
