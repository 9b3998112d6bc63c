// What the Hopper loops share on the way from finished sums to the output.
#pragma once

#include "core/grouping.hpp"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/zero_rows.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/common/ring.cuh"

namespace ng::sm90 {

// `token` and `col` place the warp's fragment within the tile.
template <class Fragment>
__device__ __forceinline__ Corner corner_of(const Params& params, const Tile& tile, int token,
                                            int col) {
  token += Fragment::first_token(lane_index());
  col += Fragment::first_col(lane_index());
  const int cols = min(params.schedule.tuning.rows, params.schedule.n - tile.col);
  return {tile.tokens.group, tile.tokens.row + token, tile.col + col, tile.tokens.count - token,
          cols - col};
}

// Finishes some sums of `warp`'s rows, from `token` on. A lane holds two tokens of rows g and
// g + 8; a trade with the lane of row g ^ 1 leaves it with neighbouring columns of the output.
template <int kCount>
__device__ __forceinline__ void finish_transposed(const Params& params, const Tile& tile, int warp,
                                                  int token, float alpha, const float* sums) {
  const bool odd = lane_index() & 4;
  float traded[kCount];
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float upper = sums[i / 4 * 4 + i / 2 % 2];
    const float lower = sums[i / 4 * 4 + i / 2 % 2 + 2];
    const float received = __shfl_xor_sync(~0U, odd ? upper : lower, 4);
    traded[i] = odd ? received : upper;
    traded[i + 1] = odd ? lower : received;
  }
  const Corner corner = corner_of<StreamFragment>(params, tile, token, warp * kWarpRows);
  finish<StreamFragment>(params.problem.epilogue, params.paired_output, corner, alpha, traded);
}

// The same for all of the warp's sums and a plain output, in far fewer instructions.
template <int kSums>
__device__ __forceinline__ void store_transposed(const Params& params, const Tile& tile, int warp,
                                                 const float (&sums)[kSums]) {
  const Matrix& out = params.problem.epilogue.out;
  const Corner corner = corner_of<TileFragment>(params, tile, 0, warp * kWarpRows);
  uint16_t* row = out.at<uint16_t>(corner.group, corner.row, 0) + corner.col;
  uint32_t pairs[kSums / 2];
  round_pairs(out.dtype, sums, pairs);
#pragma unroll
  for (uint32_t& pair : pairs) pair = ptx::movmatrix_trans(pair);
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    if (i / 2 * 8 < corner.rows_left && i % 2 * 8 < corner.cols_left) {
      *reinterpret_cast<uint32_t*>(row + i % 2 * 8) = pairs[i];
    }
    if (i % 2 == 1) row += 8 * out.row_stride;
  }
}

template <int kSums>
inline constexpr int kBatchSums = std::min(kSums, 16);

// Calls `visit(first, batch)` on the first `count` sums, a few at a time, which keeps the code
// small. Registers cannot be indexed, so the loop shifts them down; a last batch may end in stale
// ones.
template <int kSums, class Visit>
__device__ __forceinline__ void in_batches(float (&sums)[kSums], int count, Visit&& visit) {
  constexpr int kBatch = kBatchSums<kSums>;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kSums; ++i) (i < kBatch ? batch[i] : sums[i - kBatch]) = sums[i];
    visit(first, batch);
  }
}

// Of terms by column, of which each lane holds one in every 32, the one for this lane's sum at
// `col` of a TileFragment.
template <int kCount>
__device__ __forceinline__ float column_term(const float (&terms)[kCount], int col) {
  return __shfl_sync(~0U, terms[col / 32], col % 32 + TileFragment::first_col(lane_index()));
}

// The epilogue, with no addend, of a warp's rows from column `first` on. Each lane reads the bias
// of a few columns and shares them, which takes fewer registers than reading its own.
template <int kSums>
__device__ __forceinline__ void apply_staged_epilogue(const Epilogue& epilogue, int group,
                                                      int first, int n, float (&sums)[kSums]) {
  const Matrix& bias = epilogue.bias;
  float columns[ceil_div(2 * kSums, 32)];
  apply_epilogue<TileFragment>(epilogue, epilogue.alpha, sums, [&](int col) {
#pragma unroll
    for (int i = 0; 32 * i < 2 * kSums; ++i) {
      if (col > 0) break;
      const int own = first + 32 * i + lane_index();
      columns[i] = read_if(own < n, bias, bias.offset(group, 0, own));
    }
    return column_term(columns, col);
  });
}

// Rounds the eight sums that a lane has of a warp's 16 x 16, and stores them to shared memory.
template <ng_dtype kType>
__device__ __forceinline__ void stage_eight(uint32_t address, const float* sums) {
  const auto pair = [&](int i) { return round_pair<kType>(sums[2 * i], sums[2 * i + 1]); };
  ptx::stmatrix_x4(address, {pair(0), pair(1), pair(2), pair(3)});
}

// Run by one warp of each block.
__device__ __forceinline__ void zero_rows_of_no_group(const GemmProblem& problem) {
  ptx::griddepcontrol_wait();
  portable::for_each_row(
      blockIdx.x, gridDim.x, static_cast<unsigned>(problem.m),
      [&](int64_t row) { return row_without_group(problem.grouping, row); },
      [&](int row) {
        portable::zero_vectors(problem.epilogue.out, row, static_cast<int>(problem.n) / 8);
      });
}

}  // namespace ng::sm90
