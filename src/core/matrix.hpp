// The strided view that problems and kernels use.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "narrowgemm/base.h"

namespace ng {

NG_HOST_DEVICE constexpr int element_bytes(ng_dtype dtype) {
  switch (dtype) {
    case NG_INT64:
      return 8;
    case NG_FLOAT32:
    case NG_INT32:
      return 4;
    case NG_FLOAT16:
    case NG_BFLOAT16:
      return 2;
    default:
      return 1;
  }
}

// A matrix, or one for each group. Its extents belong to the problem. Strides are in elements, and
// a stride of 0 repeats: a vector over columns has no row stride, a shared matrix no group stride.
struct Matrix {
  void* data = nullptr;
  ng_dtype dtype = NG_ABSENT;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  NG_HOST_DEVICE constexpr bool present() const { return dtype != NG_ABSENT; }

  NG_HOST_DEVICE constexpr int64_t offset(int64_t group, int64_t row, int64_t col) const {
    return group * group_stride + row * row_stride + col * col_stride;
  }

  template <class T>
  NG_HOST_DEVICE T* at(int64_t group, int64_t row, int64_t col) const {
    return static_cast<T*>(data) + offset(group, row, col);
  }
};

// Whether every row is contiguous, and starts on a multiple of `bytes`.
inline bool has_aligned_rows(const Matrix& matrix, int bytes) {
  const int elements = ceil_div(bytes, element_bytes(matrix.dtype));
  return matrix.col_stride == 1 && matrix.row_stride % elements == 0 &&
         matrix.group_stride % elements == 0 && is_aligned(matrix.data, bytes);
}

// Whether rows of `cols` elements are whole, aligned vectors of `width`.
inline bool has_whole_vectors(const Matrix& matrix, int64_t cols, int width) {
  return cols % width == 0 && has_aligned_rows(matrix, width * element_bytes(matrix.dtype));
}

}  // namespace ng
