#include "ops/operands.hpp"

#include <algorithm>
#include <cinttypes>
#include <string>
#include <vector>

#include "core/nvfp4.hpp"
#include "core/text.hpp"

namespace ng::ops {
namespace {

constexpr Dtypes kByteScales{NG_UINT8, NG_FLOAT8_E4M3};

bool is_contiguous(const ng_tensor& tensor) {
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; stride *= tensor.shape[dim--]) {
    if (tensor.shape[dim] > 1 && tensor.strides[dim] != stride) return element_count(tensor) == 0;
  }
  return true;
}

Status check_absent(Argument argument, const Format& format) {
  if (!argument.present()) return {};
  return invalid_argument("%s is given; with %s codes it should be absent", argument.name,
                          format_name(format));
}

Status check_offset(const char* name, int32_t offset, bool allowed) {
  if (offset == 0 || (allowed && offset == kScaleBlock / 2)) return {};
  return invalid_argument("%s is %d; it should be %s", name, offset,
                          allowed ? "0 or 64" : "0, except for FP8 weights in blocks of 128");
}

// One scale for each row, for each matrix, or for all. A row vector is refused: beside a square
// operand it could as well be a scale for each column.
Status read_row_scales(Argument argument, const Extents& extents, Matrix& column) {
  const ng_tensor& scales = argument.tensor;
  const int most = extents.stacked ? 3 : 2;
  NG_TRY(check_tensor(argument, {NG_FLOAT32}, std::clamp(scales.ndim, 0, most)));
  column = {.data = scales.data, .dtype = NG_FLOAT32, .col_stride = 1};
  if (element_count(scales) == 1) return {};
  constexpr const char* kMeaning = "a scale for each row, unless there is one for each matrix";
  Extents wanted = extents;
  if (scales.ndim == 3 && scales.shape[1] == 1) wanted.rows = 1;
  NG_TRY(scales.ndim == 1 && !extents.stacked ? check_shape(argument, {extents.rows}, kMeaning)
                                              : check_matrices(argument, wanted, 1, kMeaning));
  if (extents.groups > 1) column.group_stride = scales.strides[0];
  if (wanted.rows > 1) column.row_stride = scales.strides[most - 2];
  return {};
}

Status read_linear_scales(Argument argument, Dtypes dtypes, Extents extents, int64_t cols,
                          Matrix& scales) {
  const auto& [name, tensor] = argument;
  extents.stacked = extents.groups != 1 || tensor.ndim == 3;
  NG_TRY(check_tensor(argument, dtypes, extents.stacked ? 3 : 2));
  NG_TRY(check_matrices(argument, extents, cols,
                        "the scales of each row of each matrix, in the linear layout"));
  scales = as_matrix(tensor);
  if (scales.col_stride == 1 || element_count(tensor) == 0) return {};
  return invalid_argument("%s has a last stride of %" PRId64 "; it should be 1", name,
                          scales.col_stride);
}

// One of `dtypes`, which have one size, for each `block` of K.
Status read_in_layout(Argument argument, Dtypes dtypes, NamedLayout layout, const Extents& extents,
                      int block, Matrix& scales) {
  if (layout.value < NG_SCALES_128X4 || layout.value > NG_SCALES_LINEAR) {
    return invalid_argument("%s is %d; it should be an ng_scale_layout, from 0 to 2", layout.name,
                            layout.value);
  }
  if (layout.get() == ScaleLayout::kLinear) {
    return read_linear_scales(argument, dtypes, extents, extents.k / block, scales);
  }

  const auto& [name, tensor] = argument;
  NG_TRY(check_any_rank(argument, dtypes));
  const auto dtype = static_cast<ng_dtype>(tensor.dtype);
  const int size = element_bytes(dtype);
  const int64_t cols = padded_scale_cols(layout.get(), extents.k / block * size) / size;
  const int64_t rows = padded_scale_rows(layout.get(), extents.rows);
  int64_t count = 0;
  if (__builtin_mul_overflow(extents.groups, rows * cols, &count) ||
      element_count(tensor) != count) {
    return invalid_argument("%s has %" PRId64 " %s; in the %dx4 layout it should have %" PRId64
                            " x %" PRId64 " x %" PRId64
                            ": the batch, the padded rows and the padded K/%d",
                            name, element_count(tensor), size == 1 ? "bytes" : "elements",
                            scale_tile_rows(layout.get()), extents.groups, rows, cols, block);
  }
  if (!is_contiguous(tensor)) {
    return invalid_argument("%s is strided; in a tiled layout it should be contiguous", name);
  }
  scales = {tensor.data, dtype, extents.groups > 1 ? rows * cols : 0, cols, 1};
  return {};
}

}  // namespace

Status OperandReader::find_format() {
  Dtypes dtypes{};
  for (const auto& [format, name] : kFormats) {
    if (format.id != given_.format) continue;
    dtypes.bits |= Dtypes{format.dtype()}.bits;
    if (format.dtype() != given_.codes.dtype) continue;
    format_ = format;
    return {};
  }
  if (dtypes.bits != 0) return check_any_rank(codes(), dtypes);
  return invalid_argument("%s is %d; it should be an ng_format, from 0 to %d", names_.format,
                          given_.format, kFormats.back().format.id);
}

Status OperandReader::read_codes(Ranks ranks, Operand& operand) {
  NG_TRY(find_format());
  const int ndim = std::clamp(given_.codes.ndim, ranks.least, ranks.most);
  NG_TRY(check_tensor(codes(), {format_.dtype()}, ndim));
  operand.format = format_;
  operand.codes = as_matrix(given_.codes);
  return read_extents(codes(), format_.packed() ? 2 : 1,
                      format_.scales_elements() ? format_.scale_cols : 1, extents_);
}

Status OperandReader::check_extents(const Extents& wanted, const char* meaning) const {
  if (!format_.packed() || wanted.k % 2 == 0) {
    return check_matrices(codes(), wanted, format_.stored_cols(wanted.k), meaning);
  }
  return invalid_argument("%s has K = %" PRId64 " elements in a row; it should have %" PRId64
                          ", for %s",
                          names_.codes, extents_.k, wanted.k, meaning);
}

Status OperandReader::read_block_scales(Operand& operand) const {
  const Dtypes dtypes = format_.has_small_blocks() ? Dtypes{NG_FLOAT32, NG_INT32, NG_UINT8}
                                                   : Dtypes{NG_FLOAT32, NG_INT32};
  NG_TRY(check_tensor(scale(), dtypes, given_.codes.ndim));
  operand.scales = as_matrix(given_.scale);
  const bool packed = given_.scale.dtype == NG_INT32;
  const int64_t blocks =
      extents_.k == 0 ? 0 : ceil_div(extents_.k + operand.k_offset, int{format_.scale_cols});
  const int64_t cols = packed ? ceil_div(blocks, 4) : blocks;
  Extents wanted = extents_;
  if (wanted.rows > 0) wanted.rows = operand.scale_row(wanted.rows - 1) + 1;
  if (check_matrices(scale(), wanted, cols, "").ok()) return {};

  const std::string offset =
      operand.row_offset + operand.k_offset == 0
          ? ""
          : format(" at offset (%d, %d)", operand.row_offset, operand.k_offset);
  const std::string meaning = format(
      "a scale for each %d x %d block of %s%s%s%s", format_.scale_rows, format_.scale_cols,
      names_.codes, offset.c_str(), packed ? ", four to an int32" : "", names_.other_scale_shape);
  return check_matrices(scale(), wanted, cols, meaning.c_str());
}

Status OperandReader::read_group_size(Operand& operand) const {
  const int size = operand.group_size = given_.group_size;
  if (format_.scale_type == ScaleType::kHalf) {
    if (size > 0 && size % format_.scale_cols == 0 && extents_.k % size == 0) return {};
    return invalid_argument("%s is %d; it should be a multiple of %d that divides K = %" PRId64,
                            names_.group_size, size, format_.scale_cols, extents_.k);
  }
  if (size == 0) return check_absent(zero_point(), format_);
  return invalid_argument("%s is %d; with %s codes it should be 0", names_.group_size, size,
                          format_name(format_));
}

Status OperandReader::read_laid_out_scales(Operand& operand) const {
  const NamedLayout layout{names_.scale_layout, given_.scale_layout};
  const auto read = [&](Argument argument, Dtypes dtypes, Matrix& matrix) {
    return read_in_layout(argument, dtypes, layout, extents_, operand.scale_k(), matrix);
  };
  if (format_.scale_type == ScaleType::kUe4m3) {
    NG_TRY(read_byte_scales(scale(), layout, extents_, format_.scale_cols, operand.scales));
  } else {
    const bool has_bytes = format_.scale_type == ScaleType::kUe8m0;
    NG_TRY(read(scale(), has_bytes ? Dtypes{NG_UINT8} : kFloats, operand.scales));
  }
  operand.scale_layout = layout.get();
  return zero_point().present() ? read(zero_point(), {NG_UINT8}, operand.zero_points) : Status{};
}

Status OperandReader::read_scales(bool is_weight, Operand& operand, GroupFactors& global) const {
  const bool may_be_shard = is_weight && format_.scale_cols == kScaleBlock;
  NG_TRY(check_offset(names_.row_offset, given_.row_offset, may_be_shard));
  NG_TRY(check_offset(names_.k_offset, given_.k_offset, may_be_shard));
  operand.row_offset = given_.row_offset;
  operand.k_offset = given_.k_offset;
  NG_TRY(format_.has_global_scale ? read_group_factors(global_scale(), extents_.groups, global)
                                  : check_absent(global_scale(), format_));
  NG_TRY(read_group_size(operand));
  switch (format_.scale_type) {
    case ScaleType::kNone:
      return check_absent(scale(), format_);
    case ScaleType::kFloat32:
      return read_row_scales(scale(), extents_, operand.scales);
    case ScaleType::kFloat32OrUe8m0:
      return read_block_scales(operand);
    default:
      return read_laid_out_scales(operand);
  }
}

Status read_extents(Argument argument, int per_element, int block, Extents& extents) {
  const auto& [name, tensor] = argument;
  const int64_t* shape = tensor.shape + tensor.ndim - 2;
  const bool stacked = tensor.ndim == 3;
  extents = {stacked, stacked ? tensor.shape[0] : 1, shape[0], per_element * shape[1]};
  if ((extents.k & (block - 1)) == 0 && extents.k <= kMaxExtent) return {};
  return invalid_argument("%s has K = %" PRId64
                          " elements in a row; it should be a multiple of %d, up to %" PRId64,
                          name, extents.k, block, kMaxExtent);
}

Status check_matrices(Argument argument, const Extents& extents, int64_t cols,
                      const char* meaning) {
  return extents.stacked ? check_shape(argument, {extents.groups, extents.rows, cols}, meaning)
                         : check_shape(argument, {extents.rows, cols}, meaning);
}

Status read_byte_scales(Argument argument, NamedLayout layout, const Extents& extents, int block,
                        Matrix& scales) {
  NG_TRY(read_in_layout(argument, kByteScales, layout, extents, block, scales));
  scales.dtype = NG_UINT8;
  return {};
}

Status read_group_factors(Argument argument, int64_t groups, GroupFactors& factors) {
  if (!argument.present()) return {};
  const ng_tensor& tensor = argument.tensor;
  NG_TRY(check_any_rank(argument, {NG_FLOAT32}));
  factors = {static_cast<const float*>(tensor.data)};
  if (element_count(tensor) == 1) return {};
  NG_TRY(check_shape(argument, {groups}, "one for each matrix, unless there is only one"));
  factors.stride = tensor.strides[0];
  return {};
}

Status find_pairing(const Format& x, const Format& w, const char*& operation) {
  for (const Pairing& pairing : kPairings) {
    operation = pairing.operation;
    if (pairing.w == w && pairing.x == x) return {};
  }
  std::vector<const char*> partners;
  for (const Pairing& pairing : kPairings) {
    if (pairing.w == w) partners.push_back(format_name(pairing.x));
  }
  return unsupported("x is %s; with %s weights it should be %s", format_name(x), format_name(w),
                     join(partners, " or ").c_str());
}

}  // namespace ng::ops
