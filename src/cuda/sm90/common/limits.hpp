// What the Hopper loops ask of a problem.
#pragma once

#include <cstdint>

#include "core/gemm_problem.hpp"

namespace ng::sm90 {

// Item numbers, doubled in a halved wave, must fit in 32 bits.
inline constexpr int64_t kMaxItems = int64_t{1} << 29;
inline constexpr int64_t kMaxTmaStride = int64_t{1} << 40;

inline bool suits_tma(const Matrix& matrix, int64_t k) {
  const int bytes = element_bytes(matrix.dtype);
  const auto suits = [&](int64_t stride) {
    return stride * bytes % 16 == 0 && stride * bytes < kMaxTmaStride;
  };
  return matrix.col_stride == 1 && matrix.row_stride >= k && suits(matrix.row_stride) &&
         suits(matrix.group_stride) && is_aligned(matrix.data, 16);
}

// Whether every row of the output is whole, aligned vectors of `width` elements.
inline bool stores_vectors(const GemmProblem& problem, int width) {
  const Matrix& out = problem.epilogue.out;
  return out.col_stride == 1 && problem.n % width == 0 && out.row_stride % width == 0 &&
         out.group_stride % width == 0 && is_aligned(out.data, width * element_bytes(out.dtype));
}

// Whether the output is 16-bit rows of whole 16-byte vectors, with no addend.
inline bool has_staged_output(const GemmProblem& problem) {
  return problem.epilogue.out.dtype != NG_FLOAT32 && !problem.epilogue.addend.present() &&
         stores_vectors(problem, 8);
}

// That, and no bias or alpha.
inline bool has_plain_output(const GemmProblem& problem) {
  return has_staged_output(problem) && !problem.epilogue.bias.present() &&
         problem.epilogue.alpha == 1;
}

// Whether there are rows of no group that nothing has zeroed yet.
inline bool can_zero_rows(const GemmProblem& problem) {
  return problem.grouping.layout == GroupLayout::kRowIndices &&
         problem.grouping.list.size == nullptr;
}

}  // namespace ng::sm90
