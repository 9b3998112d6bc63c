// What the kernel before a GEMM may prefetch for it.
#pragma once

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::ops {

// Rows with gaps between them are not worth prefetching.
inline Upcoming upcoming_of(const GemmProblem& gemm) {
  const Matrix& codes = gemm.w.codes;
  if (codes.row_stride != gemm.w.format.stored_cols(gemm.k) || !has_aligned_rows(codes, 16))
    return {};
  const int size = element_bytes(codes.dtype);
  return {codes.data, gemm.n * codes.row_stride * size, codes.group_stride * size};
}

}  // namespace ng::ops
