// The checks that operations make of their tensors, and the step from a tensor to a Matrix.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "core/matrix.hpp"
#include "core/status.hpp"

namespace ng {

// A tensor, and the name by which messages call it.
struct Argument {
  const char* name;
  const ng_tensor& tensor;

  bool present() const { return tensor.dtype != NG_ABSENT; }
};

// A set of ng_dtype. One that holds NG_ABSENT makes a tensor optional.
struct Dtypes {
  uint32_t bits = 0;

  constexpr Dtypes(std::initializer_list<ng_dtype> dtypes) {
    for (const ng_dtype dtype : dtypes) bits |= 1U << dtype;
  }
  constexpr bool contains(int32_t dtype) const {
    return dtype >= 0 && dtype < 32 && (bits >> dtype & 1U) != 0;
  }
};

inline constexpr Dtypes kFloats{NG_FLOAT32, NG_FLOAT16, NG_BFLOAT16};
inline constexpr Dtypes kOptionalFloats{NG_ABSENT, NG_FLOAT32, NG_FLOAT16, NG_BFLOAT16};
inline constexpr Dtypes kIndices{NG_INT32, NG_INT64};

std::string dtype_name(int32_t dtype);

// Checks a tensor on its own: dtype, rank, device, extents, strides and the alignment of `data`.
// Everything below takes only tensors that have passed.
Status check_tensor(Argument argument, Dtypes dtypes, int ndim);
Status check_any_rank(Argument argument, Dtypes dtypes);

int64_t element_count(const ng_tensor& tensor);

// `meaning` explains the expected shape, as in "[M, N]". An absent tensor passes.
Status check_shape(Argument argument, std::initializer_list<int64_t> shape, const char* meaning);

// Checks that all tensors are on the first input's device and have data, and that no output
// overlaps itself or another tensor. Absent tensors are skipped. When only `planning`, data may be
// null, so that a call can be sized before its tensors are allocated.
Status check_memory(std::initializer_list<Argument> outputs, std::initializer_list<Argument> inputs,
                    bool planning);

// Whether element i of one is element i of the other, for every i.
bool same_elements(const ng_tensor& a, const ng_tensor& b);

// The last three dimensions are group, row and column, and missing ones repeat. A dimension of one
// element has no meaningful stride, so it gets that of a dense matrix with rows padded to 16 bytes.
Matrix as_matrix(const ng_tensor& tensor);

}  // namespace ng
