// From a caller's operand to an Operand, for any row of the table of formats.
#pragma once

#include "core/gemm_problem.hpp"
#include "core/status.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/matmul.h"

namespace ng::ops {

// A matrix or a stack of them, with `k` in elements.
struct Extents {
  bool stacked = false;
  int64_t groups = 1;
  int64_t rows = 0;
  int64_t k = 0;
};

struct Ranks {
  int least = 2;
  int most = 3;
};

// What messages call the parts of an operand. A short form names only those that it has.
struct OperandNames {
  const char* codes;
  const char* scale = "";
  const char* scale_layout = "";
  const char* row_offset = "";
  const char* k_offset = "";
  const char* global_scale = "";
  const char* format = "";
  const char* zero_point = "";
  const char* group_size = "";
  const char* other_scale_shape = "";  // Ends the message about the shape of block scales.
};

// NOLINTBEGIN(bugprone-macro-parentheses): the literals are joined.
#define NG_OPERAND_NAMES(operand)                                                               \
  {                                                                                             \
    operand ".codes", operand ".scale", operand ".scale_layout", operand ".row_offset",         \
        operand ".k_offset", operand ".global_scale", operand ".format", operand ".zero_point", \
        operand ".group_size"                                                                   \
  }
// NOLINTEND(bugprone-macro-parentheses)

// Reads an operand in two steps, so that the shapes of all codes can be compared before any scale
// is blamed for not fitting them.
class OperandReader {
 public:
  OperandReader(const ng_operand& given, const OperandNames& names)
      : given_(given), names_(names) {}

  // Sets the operand's format and codes, and `extents`.
  Status read_codes(Ranks ranks, Operand& operand);
  // Sets all the rest. Only weights may have offsets.
  Status read_scales(bool is_weight, Operand& operand, GroupFactors& global) const;

  // Compares the extents of the codes with what another argument implies.
  Status check_extents(const Extents& wanted, const char* meaning) const;

  const Extents& extents() const { return extents_; }
  Argument codes() const { return {names_.codes, given_.codes}; }
  Argument scale() const { return {names_.scale, given_.scale}; }
  Argument global_scale() const { return {names_.global_scale, given_.global_scale}; }
  Argument zero_point() const { return {names_.zero_point, given_.zero_point}; }

 private:
  Status find_format();
  Status read_block_scales(Operand& operand) const;
  Status read_group_size(Operand& operand) const;
  Status read_laid_out_scales(Operand& operand) const;

  const ng_operand& given_;
  const OperandNames& names_;
  Format format_;
  Extents extents_;
};

// Of a tensor whose dtype holds `per_element` elements. `block`, a power of two, must divide K.
Status read_extents(Argument argument, int per_element, int block, Extents& extents);

// Checks the shape [groups?, rows, cols] of a tensor that has passed `check_tensor`.
Status check_matrices(Argument argument, const Extents& extents, int64_t cols, const char* meaning);

struct NamedLayout {
  const char* name;
  int32_t value;

  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): `read_byte_scales` checks it.
  ScaleLayout get() const { return static_cast<ScaleLayout>(value); }
};

// Scales of ScaleType::kUe4m3, one for each `block` of K.
Status read_byte_scales(Argument argument, NamedLayout layout, const Extents& extents, int block,
                        Matrix& scales);

// An optional FP32 number, or one for each of `groups`.
Status read_group_factors(Argument argument, int64_t groups, GroupFactors& factors);

// The operation whose kernels multiply two formats, if there is one.
Status find_pairing(const Format& x, const Format& w, const char*& operation);

}  // namespace ng::ops
