// The one description of a matrix product that every GEMM kernel takes.
#pragma once

#include <cstdint>
#include <utility>

#include "core/format.hpp"
#include "core/gating.hpp"
#include "core/matrix.hpp"
#include "core/token_tile.hpp"

namespace ng {

// Every extent is at most this, so that a tile's coordinates fit in 32 bits.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 4096;

// How the bytes of a 4-bit format's scales and zero points are ordered. Their Matrix has a column
// stride of 1, and its row stride is the padded number of columns (any pitch under kLinear).
enum class ScaleLayout : uint8_t { k128x4, k8x4, kLinear };

// A matrix of codes, or one for each group, and all that says what they mean.
struct Operand {
  Matrix codes;
  Matrix scales{};  // Those by row are a column.
  Format format = formats::kBf16;
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  int row_offset = 0;  // Where a shard of weights starts in its first scale block: 0 or 64.
  int k_offset = 0;
  int group_size = 0;    // INT4's.
  Matrix zero_points{};  // Likewise, and optional.

  // The elements of a row that share a scale.
  NG_HOST_DEVICE constexpr int scale_k() const {
    return group_size != 0 ? group_size : format.scale_cols;
  }

  // For a kernel that takes blocks of one size only.
  template <int kBlock>
  NG_HOST_DEVICE constexpr int64_t scale_row_in(int64_t row) const {
    return format.scale_rows == 1 ? row : (row + row_offset) / kBlock;
  }
  NG_HOST_DEVICE constexpr int64_t scale_row(int64_t row) const {
    return format.scale_cols == kSmallBlock ? scale_row_in<kSmallBlock>(row)
                                            : scale_row_in<kScaleBlock>(row);
  }
};

// One FP32 for each group, or none. It is smaller than a Matrix because a short kernel pays for
// each line of the constant cache that it reads.
struct GroupFactors {
  const float* data = nullptr;
  int64_t stride = 0;

  NG_HOST_DEVICE constexpr bool present() const { return data != nullptr; }
  NG_HOST_DEVICE float or_one(int64_t group) const { return present() ? data[group * stride] : 1; }
};

// The steps from a finished FP32 sum to an output element, each rounded to FP32, in this order:
// times w's and then x's scale by row, times `alpha_of`, plus bias, plus addend.
struct Epilogue {
  Matrix out;
  Matrix addend;  // Optional; may be `out` itself.
  Matrix bias;    // Optional; indexed by column.
  float alpha = 1;
  // Optional, where a format has a global scale. The first multiplies `alpha`, and the product of
  // the others divides it.
  GroupFactors device_alpha{};
  GroupFactors x_global{};
  GroupFactors w_global{};

  NG_HOST_DEVICE constexpr bool divides() const { return x_global.present() || w_global.present(); }
};

// Which rows meet which group's weights. Under kBatch and kMasked each group has m rows of its own,
// a group stride apart. Under kEnds and kRowIndices the groups share out one matrix of m rows.
enum class GroupLayout : uint8_t {
  kDense,
  kBatch,       // All m rows of every group.
  kMasked,      // The first index[g] rows of group g.
  kEnds,        // Group g ends before row index[g], and starts at the previous end, aligned.
  kRowIndices,  // Row i belongs to group index[i]. A row of no group becomes zeros.
};

struct Grouping {
  GroupLayout layout = GroupLayout::kDense;
  int64_t groups = 1;
  Matrix index{};             // INT32 or INT64, indexed by column. It may hold any values.
  int alignment = 1;          // kEnds.
  bool zero_gaps = false;     // kEnds: the rows that alignment skips become zeros.
  int64_t expected_rows = 0;  // Of a group that has any. Only a hint for planning.
  TokenTileList list{};       // Optional: the tiles, already cut to `Config::tile_tokens`.

  NG_HOST_DEVICE constexpr bool present() const { return layout != GroupLayout::kDense; }
};

// Row i of the product reads row `source(i)` of x and of its scales, which have `count` rows.
struct Gather {
  const int32_t* rows = nullptr;  // It may hold any values.
  int32_t count = 0;

  NG_HOST_DEVICE constexpr bool present() const { return count != 0; }
  NG_HOST_DEVICE constexpr int clamped(int32_t row) const {
    return static_cast<uint32_t>(row) < static_cast<uint32_t>(count) ? row : 0;
  }
  NG_HOST_DEVICE int64_t source(int64_t row) const { return present() ? clamped(rows[row]) : row; }
};

struct Fusion;

// out[m, n] = epilogue(x[m, k] * w[n, k]^T). Arguments are already checked, and m and n are not 0.
struct GemmProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand x;
  Operand w;
  bool fast_accumulation = false;  // With scales by row: the tensor cores' own FP8 sum will do.
  Epilogue epilogue;
  Grouping grouping{};
  // These two are for a dense product, or kEnds with no gaps, and never meet an addend. They come
  // last, so that a kernel without them reads no more lines of the constant cache.
  Gating gating{};
  Gather gather{};
  const Fusion* fusion = nullptr;  // Optional.

  NG_HOST_DEVICE constexpr int64_t out_cols() const { return gating.has_gate() ? n / 2 : n; }
  NG_HOST_DEVICE constexpr int64_t w_scale_rows() const { return w.scale_row(n - 1) + 1; }
  // These two count blocks of kScaleBlock.
  NG_HOST_DEVICE constexpr int64_t w_scale_cols() const {
    return k == 0 ? 0 : ceil_div(k + w.k_offset, kScaleBlock);
  }
  NG_HOST_DEVICE constexpr int64_t x_scale_cols() const { return ceil_div(k, kScaleBlock); }
};

// The problem whose product is the transpose. The epilogue stays as it is.
constexpr GemmProblem with_roles_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.x, problem.w);
  return problem;
}

}  // namespace ng
