// The tile loop's usual way out: 16-bit results go through shared memory to TMA.
//
// Each slab has a buffer. Its warpgroup fills it and goes on to the next tile, while a warp of its
// own stores it, since the fence and the issue of each box would idle the tensor cores.
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"

namespace ng::sm90 {

// One warp's view of the buffers.
template <Variant kVariant>
class OutputBuffers {
 public:
  __device__ explicit OutputBuffers(const Params& params) : params_(params) {}

  // Run by each warp of the slab's warpgroup.
  template <int kSums>
  __device__ __forceinline__ void fill(const Tile& tile, int slab, int warp, float (&sums)[kSums]) {
    const Epilogue& epilogue = params_.problem.epilogue;
    apply_alpha(epilogue, sums);
    if (epilogue.bias.present()) add_bias(tile, sums);
    uint32_t pairs[kSums / 2];
    round_pairs(epilogue.out.dtype, sums, pairs);

    const int row = warp % 4 * kWarpRows + lane_index() % 16;
#pragma unroll
    for (int first = 0; first < kVariant.rows; first += kCols) {
      const BarrierPair barriers = next_use(slab);
      barriers.wait_empty();
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
        const uint32_t* four = pairs + (first + col) / 4;
        ptx::stmatrix_x4(shared_address(offset(slab, row, col + lane_index() / 16 * 8)),
                         {four[0], four[1], four[2], four[3]});
      }
      ptx::fence_proxy_async();
      arrive_as_warp(barriers.full());
    }
  }

  // Run by the storing warp.
  __device__ __forceinline__ void drain(const Tile& tile) {
    if (tile.col >= params_.problem.n) return;
#pragma unroll 1
    for (int first = 0; first < kVariant.rows; first += kCols) {
#pragma unroll 1
      for (int slab = 0; slab * kSlab < tile.tokens.count; ++slab) {
        const BarrierPair barriers = next_use(slab);
        barriers.wait_full();
        store(tile, slab, tile.col + first);
        arrive_as_warp(barriers.empty());
      }
    }
  }

 private:
  static constexpr int kCols = kVariant.buffer_cols();
  static constexpr int kBoxCols = kVariant.box_cols();

  __device__ __forceinline__ BarrierPair next_use(int slab) {
    const BarrierPair barriers{kOutputBarriers + slab * kPairBytes, parities_ >> slab & 1};
    parities_ ^= 1 << slab;
    return barriers;
  }

  __device__ __forceinline__ int offset(int slab, int row, int col) const {
    return params_.layout.output + slab * kVariant.buffer_bytes() +
           buffer_offset(kBoxCols, row, col);
  }

  // Each lane reads a few columns and shares them, which takes fewer registers than reading its
  // own.
  template <int kSums>
  __device__ __forceinline__ void add_bias(const Tile& tile, float (&sums)[kSums]) const {
    const Matrix& bias = params_.problem.epilogue.bias;
    const int lane = lane_index();
    float columns[ceil_div(kVariant.rows, 32)];
#pragma unroll
    for (int i = 0; 32 * i < kVariant.rows; ++i) {
      const int col = tile.col + 32 * i + lane;
      columns[i] = read_if(col < params_.problem.n, bias, bias.offset(tile.tokens.group, 0, col));
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (TileFragment::token(i) != 0) continue;
      const int col = TileFragment::col(i);
      const float value =
          __shfl_sync(~0U, columns[col / 32], col % 32 + TileFragment::first_col(lane));
      sums[i] = __fadd_rn(sums[i], value);
      sums[i + 2] = __fadd_rn(sums[i + 2], value);
    }
  }

  __device__ __forceinline__ void store(const Tile& tile, int slab, int first_col) const {
    const GemmProblem& problem = params_.problem;
    const Matrix& out = problem.epilogue.out;
    const int first_row = tile.tokens.row + slab * kSlab;
    const int rows = tile.tokens.count - slab * kSlab;
    if (rows >= kSlab || first_row + rows == params_.schedule.m) {
      if (!ptx::elect_sync()) return;
#pragma unroll
      for (int col = 0; col < kCols; col += kBoxCols) {
        ptx::tma_store(params_.out_map, {first_col + col, first_row, layer_of(out, tile)},
                       shared_address(offset(slab, 0, col)));
      }
      ptx::tma_store_wait_read();
      return;
    }
    // TMA clips at the tensor's edge but not at a group's.
    constexpr int kVectors = kCols / 8;
    uint16_t* corner = out.at<uint16_t>(tile.tokens.group, first_row, first_col);
    const int cols = static_cast<int>(problem.n) - first_col;
#pragma unroll 1
    for (int done = 0; done < rows * kVectors; done += 32) {
      const int row = (done + lane_index()) / kVectors;
      const int col = (done + lane_index()) % kVectors * 8;
      if (row < rows && col < cols) {
        *reinterpret_cast<uint4*>(corner + row * out.row_stride + col) =
            read_shared<uint4>(offset(slab, row, col));
      }
    }
  }

  const Params& params_;
  int parities_ = 0;  // A bit for each buffer.
};

}  // namespace ng::sm90
