#include "ops/lora_arguments.hpp"

#include <cinttypes>

namespace ng::ops::lora_arguments {
namespace {

constexpr Dtypes kOptionalIndices{NG_ABSENT, NG_INT32, NG_INT64};
constexpr const char* kEachSlot = "one for each slot of weights";

int64_t stride_bytes(const ng_tensor& vector) {
  return stride(vector, 0) * element_bytes(dtype_of(vector));
}

}  // namespace

int extent(const ng_tensor& tensor, int dim) {
  return static_cast<int>(tensor.shape[dim < 0 ? tensor.ndim + dim : dim]);
}

int64_t stride(const ng_tensor& tensor, int dim) {
  return extent(tensor, dim) > 1 ? tensor.strides[dim < 0 ? tensor.ndim + dim : dim] : 0;
}

Matrix view_of(const ng_tensor& tensor, int64_t group_stride, int64_t row_stride) {
  const int64_t col_stride = extent(tensor, -1) > 1 ? stride(tensor, -1) : 1;
  return {tensor.data, dtype_of(tensor), group_stride, row_stride, col_stride};
}

Matrix by_slot(const ng_tensor& tensor) {
  return view_of(tensor, stride(tensor, 0), stride(tensor, -2));
}

Indices as_indices(const ng_tensor& tensor) {
  if (tensor.dtype == NG_ABSENT) return {};
  return {static_cast<const char*>(tensor.data), static_cast<uint32_t>(stride_bytes(tensor)), true,
          tensor.dtype == NG_INT64};
}

Status check_row_count(const char* name, int64_t rows) {
  if (rows <= kMaxLoraRows) return {};
  return invalid_argument("%s has %" PRId64 " rows; it should have at most 2^26", name, rows);
}

Status check_at_least(Argument argument, int dim, int64_t least, const char* meaning) {
  if (!argument.present() || extent(argument.tensor, dim) >= least) return {};
  return invalid_argument("%s has %d %s; it should have at least %" PRId64 ", %s", argument.name,
                          extent(argument.tensor, dim), dim == 0 ? "entries" : "columns", least,
                          meaning);
}

Status check_indices(Argument argument, Dtypes dtypes, int64_t least, const char* meaning) {
  NG_TRY(check_tensor(argument, dtypes, 1));
  if (argument.present() && stride_bytes(argument.tensor) > UINT32_MAX) {
    return invalid_argument("%s has stride %" PRId64 "; its entries should be under 4 GiB apart",
                            argument.name, argument.tensor.strides[0]);
  }
  return check_at_least(argument, 0, least, meaning);
}

Status read_ranks(const ng_tensor& ranks, const LoraNames& names, LoraBatch& batch) {
  NG_TRY(check_indices({names.ranks, ranks}, kIndices, batch.pool_slots, kEachSlot));
  batch.ranks = as_indices(ranks);
  return {};
}

Status read_batch(const ng_lora_batch& given, const LoraNames& names, LoraBatch& batch) {
  const int64_t count = given.segments;
  if (count < 0) {
    return invalid_argument("%s is %d; it should be 0 or more", names.segments, given.segments);
  }
  batch.segments = given.segments;
  batch.has_lengths = given.lengths.dtype != NG_ABSENT;
  constexpr const char* kEach = "one for each segment";
  const bool has_end = !batch.has_lengths && count > 0;
  NG_TRY(check_indices({names.starts, given.starts}, kIndices, has_end ? count + 1 : count,
                       has_end ? "one for each segment and then the end" : kEach));
  NG_TRY(check_indices({names.lengths, given.lengths}, kOptionalIndices, count, kEach));
  NG_TRY(check_indices({names.slots, given.slots}, kIndices, count, kEach));
  NG_TRY(read_ranks(given.ranks, names, batch));
  NG_TRY(check_indices({names.permutation, given.permutation}, kOptionalIndices, batch.tokens,
                       "one for each token"));
  batch.starts = as_indices(given.starts);
  batch.ends = batch.has_lengths ? as_indices(given.lengths) : batch.starts;
  if (has_end && batch.ends.data != nullptr) batch.ends.data += batch.ends.stride_bytes;
  batch.slots = as_indices(given.slots);
  batch.permutation = as_indices(given.permutation);
  return {};
}

Status read_slices(const ng_tensor& scalings, const ng_tensor& offsets, const LoraNames& names,
                   LoraProblem& expand) {
  const Argument factors{names.scalings, scalings};
  const bool per_slice = scalings.ndim == 2;
  NG_TRY(check_tensor(factors, {NG_FLOAT32}, per_slice ? 2 : 1));
  NG_TRY(check_at_least(factors, 0, expand.batch.pool_slots, kEachSlot));
  if (per_slice) NG_TRY(check_shape(factors, {scalings.shape[0], expand.slices}, "[L, slices]"));
  expand.scalings = {scalings.data, NG_FLOAT32, 0, stride(scalings, 0),
                     per_slice ? stride(scalings, 1) : 0};

  NG_TRY(check_indices({names.offsets, offsets}, kOptionalIndices, 0, ""));
  NG_TRY(check_shape({names.offsets, offsets}, {expand.slices + 1}, "[slices + 1]"));
  expand.offsets = as_indices(offsets);
  if (expand.offsets.present || expand.columns % expand.slices == 0) return {};
  return invalid_argument(
      "%s has %d rows; without offsets that should be a multiple of the %d slices", names.b,
      expand.columns, expand.slices);
}

}  // namespace ng::ops::lora_arguments
