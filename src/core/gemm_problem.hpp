// The one description of a matrix product that every GEMM kernel takes.
#pragma once

#include <cstdint>
#include <utility>

#include "core/matrix.hpp"
#include "core/token_tile.hpp"

namespace ng {

// The K extent of a scale block, and the N extent of a weight's.
inline constexpr int kScaleBlock = 128;

// Every extent is at most this, so that a tile's coordinates fit in 32 bits.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 4096;

enum class Scaling : uint8_t {
  kNone,       // 16-bit operands.
  kRowColumn,  // x_scale[i] * w_scale[j] on the whole sum. Both are FP32 columns, indexed by row.
  kBlock,      // A scale for each 128 of K, applied to that part of the sum.
  // w is UINT8 [n, k / 2] of E2M1 pairs, with a scale byte for each 16 of K, and k is a multiple of
  // 16. x is the same, or FLOAT16 or BFLOAT16 [m, k] with no x_scale. See core/nvfp4.hpp.
  kNvfp4,
};

// How the scale bytes of kNvfp4 are ordered. Their Matrix is UINT8 with a column stride of 1, and
// its row stride is the padded number of columns (any pitch under kLinear).
enum class ScaleLayout : uint8_t { k128x4, k8x4, kLinear };

// The steps from a finished FP32 sum to an output element, each rounded to FP32, in this order:
// times w_scale then x_scale (kRowColumn only), times alpha, plus bias, plus addend.
struct Epilogue {
  Matrix out;
  Matrix addend;  // Optional; may be `out` itself.
  Matrix bias;    // Optional; indexed by column.
  float alpha = 1;
  Matrix device_alpha{};  // kNvfp4, optional: one FP32 for each group, which multiplies `alpha`.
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

// out[m, n] = epilogue(x[m, k] * w[n, k]^T). Arguments are already checked, and m and n are not 0.
struct GemmProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrix x;
  Matrix w;

  Scaling scaling = Scaling::kNone;
  Matrix x_scale;  // Under kBlock each is FP32, or INT32 words of four UE8M0 bytes along K.
  Matrix w_scale;
  bool w_scale_per_row = false;    // kBlock: one for each row of w, and not for each 128.
  int n_offset = 0;                // kBlock: where w starts in its first scale block, 0 or 64.
  int k_offset = 0;                // The blocks of x start at its column 0 regardless.
  bool fast_accumulation = false;  // kRowColumn: the tensor cores' own FP8 sum is good enough.
  ScaleLayout x_scale_layout = ScaleLayout::kLinear;  // kNvfp4.
  ScaleLayout w_scale_layout = ScaleLayout::kLinear;

  Epilogue epilogue;
  Grouping grouping{};

  NG_HOST_DEVICE constexpr int64_t w_scale_row(int64_t row) const {
    return w_scale_per_row ? row : (row + n_offset) / kScaleBlock;
  }
  NG_HOST_DEVICE constexpr int64_t w_scale_rows() const { return w_scale_row(n - 1) + 1; }
  NG_HOST_DEVICE constexpr int64_t w_scale_cols() const {
    return k == 0 ? 0 : ceil_div(k + k_offset, kScaleBlock);
  }
  NG_HOST_DEVICE constexpr int64_t x_scale_cols() const { return ceil_div(k, kScaleBlock); }
};

// The problem whose product is the transpose. The epilogue stays as it is.
constexpr GemmProblem with_roles_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.x, problem.w);
  std::swap(problem.x_scale, problem.w_scale);
  std::swap(problem.x_scale_layout, problem.w_scale_layout);
  return problem;
}

}  // namespace ng
