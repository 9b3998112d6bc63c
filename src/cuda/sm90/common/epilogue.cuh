// From a thread's finished sums to the output, for both loops.
//
// Each optional step is its own pass over the registers under one uniform branch. A plain product
// then skips them all, and a pass's loads are in flight together.
#pragma once

#include <cuda_fp16.h>

#include "cuda/common/round_pair.cuh"
#include "cuda/ptx/ldmatrix.cuh"
#include "cuda/sm90/common/ring.cuh"

namespace ng::sm90 {

// The place of a thread's first sum in the output, and how far the tile extends from there.
struct Corner {
  int group;
  int row;
  int col;
  int rows_left;
  int cols_left;
};

// `token` and `col` place the warp's fragment within the tile.
template <class Fragment>
__device__ __forceinline__ Corner corner_of(const Params& params, const Tile& tile, int token,
                                            int col) {
  token += Fragment::first_token(lane_index());
  col += Fragment::first_col(lane_index());
  const int cols = min(params.schedule.tuning.rows, static_cast<int>(params.problem.n) - tile.col);
  return {tile.tokens.group, tile.tokens.row + token, tile.col + col, tile.tokens.count - token,
          cols - col};
}

template <class Fragment>
__device__ __forceinline__ bool inside(const Corner& corner, int i) {
  return Fragment::token(i) < corner.rows_left && Fragment::col(i) < corner.cols_left;
}

// Reads an FP32, FP16 or BF16 element, or gives 0, without a branch.
__device__ __forceinline__ float read_if(bool wanted, const Matrix& matrix, int64_t offset) {
  float wide = 0;
  uint16_t bits = 0;
  if (wanted && matrix.dtype == NG_FLOAT32) wide = static_cast<const float*>(matrix.data)[offset];
  if (wanted && matrix.dtype != NG_FLOAT32)
    bits = static_cast<const uint16_t*>(matrix.data)[offset];
  const float narrow = matrix.dtype == NG_FLOAT16 ? __half2float(__ushort_as_half(bits))
                                                  : __uint_as_float(uint32_t{bits} << 16);
  return matrix.dtype == NG_FLOAT32 ? wide : narrow;
}

template <int kCount>
__device__ __forceinline__ void apply_alpha(const Epilogue& epilogue, float (&sums)[kCount]) {
  if (epilogue.alpha == 1) return;
#pragma unroll
  for (float& sum : sums) sum = __fmul_rn(sum, epilogue.alpha);
}

// The steps of `Epilogue` after the scales, short of the rounding.
template <class Fragment, int kCount>
__device__ __forceinline__ void apply_epilogue(const GemmProblem& problem, const Corner& corner,
                                               float (&sums)[kCount]) {
  const Epilogue& epilogue = problem.epilogue;
  apply_alpha(epilogue, sums);
  if (const Matrix& bias = epilogue.bias; bias.present()) {
    const int64_t first = bias.offset(corner.group, 0, corner.col);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int col = Fragment::col(i);
      sums[i] =
          __fadd_rn(sums[i], read_if(col < corner.cols_left, bias, first + col * bias.col_stride));
    }
  }
  if (const Matrix& addend = epilogue.addend; addend.present()) {
    const int64_t first = addend.offset(corner.group, corner.row, corner.col);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t offset = first + addend.offset(0, Fragment::token(i), Fragment::col(i));
      sums[i] = __fadd_rn(sums[i], read_if(inside<Fragment>(corner, i), addend, offset));
    }
  }
}

// Rounds neighbouring sums to the 16-bit `type`.
template <int kCount>
__device__ __forceinline__ void round_pairs(ng_dtype type, const float (&sums)[kCount],
                                            uint32_t (&pairs)[kCount / 2]) {
  if (type == NG_FLOAT16) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pairs[i / 2] = round_pair<NG_FLOAT16>(sums[i], sums[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      pairs[i / 2] = round_pair<NG_BFLOAT16>(sums[i], sums[i + 1]);
  }
}

// `pair(i)` gives the elements i and i + 1.
template <class Fragment, int kCount, class Element, class Pair, class GetPair>
__device__ __forceinline__ void store_pairs(const Params& params, const Corner& corner,
                                            GetPair pair) {
  const Matrix& out = params.problem.epilogue.out;
  Element* first = out.at<Element>(corner.group, corner.row, corner.col);
  if (params.paired_output) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      Element* target = first + Fragment::token(i) * out.row_stride + Fragment::col(i);
      if (inside<Fragment>(corner, i)) *reinterpret_cast<Pair*>(target) = pair(i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Pair both = pair(i / 2 * 2);
      Element* target = first + out.offset(0, Fragment::token(i), Fragment::col(i));
      if (inside<Fragment>(corner, i)) *target = i % 2 == 0 ? both.x : both.y;
    }
  }
}

// Applies the epilogue and stores straight from registers, to an output of any type and strides.
template <class Fragment, int kCount>
__device__ __forceinline__ void finish(const Params& params, const Corner& corner,
                                       float (&sums)[kCount]) {
  apply_epilogue<Fragment>(params.problem, corner, sums);
  const ng_dtype type = params.problem.epilogue.out.dtype;
  if (type == NG_FLOAT32) {
    store_pairs<Fragment, kCount, float, float2>(
        params, corner, [&](int i) { return make_float2(sums[i], sums[i + 1]); });
  } else {
    uint32_t pairs[kCount / 2];
    round_pairs(type, sums, pairs);
    store_pairs<Fragment, kCount, uint16_t, ushort2>(params, corner, [&](int i) {
      return make_ushort2(pairs[i / 2] & 0xFFFF, pairs[i / 2] >> 16);
    });
  }
}

// Finishes some sums of `warp`'s rows, from `token` on. A lane holds two tokens of rows g and
// g + 8; a trade with the lane of row g ^ 1 leaves it with neighbouring columns of the output.
template <int kCount>
__device__ __forceinline__ void finish_transposed(const Params& params, const Tile& tile, int warp,
                                                  int token, const float* sums) {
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
  finish<StreamFragment>(params, corner, traded);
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

}  // namespace ng::sm90
