// The checks of LoRA's tensors, for its own calls and for the layers that take adapters.
#pragma once

#include "core/lora_problem.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/lora.h"

namespace ng::ops {

// What messages call the parts of a pool and of its batch.
struct LoraNames {
  const char* a;
  const char* b;
  const char* scalings;
  const char* offsets;
  const char* starts;
  const char* lengths;
  const char* slots;
  const char* ranks;
  const char* permutation;
  const char* segments;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the literals are joined.
#define NG_LORA_NAMES(pool, batch, a, b)                                                        \
  {                                                                                             \
    pool a, pool b, pool "scalings", pool "offsets", pool batch "starts", pool batch "lengths", \
        pool batch "slots", pool batch "ranks", pool batch "permutation", pool batch "segments" \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace lora_arguments {

inline constexpr Dtypes kValues{NG_BFLOAT16, NG_FLOAT16};

inline ng_dtype dtype_of(const ng_tensor& tensor) { return static_cast<ng_dtype>(tensor.dtype); }

// `dim` counts from the end if it is negative.
int extent(const ng_tensor& tensor, int dim);
int64_t stride(const ng_tensor& tensor, int dim);

Matrix view_of(const ng_tensor& tensor, int64_t group_stride, int64_t row_stride);
Matrix by_slot(const ng_tensor& tensor);
Indices as_indices(const ng_tensor& tensor);

Status check_row_count(const char* name, int64_t rows);
Status check_at_least(Argument argument, int dim, int64_t least, const char* meaning);
Status check_indices(Argument argument, Dtypes dtypes, int64_t least, const char* meaning);

// These complete a batch whose tokens and pool are known, and an expand whose slices are.
Status read_ranks(const ng_tensor& ranks, const LoraNames& names, LoraBatch& batch);
Status read_batch(const ng_lora_batch& given, const LoraNames& names, LoraBatch& batch);
Status read_slices(const ng_tensor& scalings, const ng_tensor& offsets, const LoraNames& names,
                   LoraProblem& expand);

}  // namespace lora_arguments
}  // namespace ng::ops
