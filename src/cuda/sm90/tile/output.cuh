// The tile loop's usual way out: 16-bit results go through shared memory to TMA.
//
// Each slab has a buffer. Its warpgroup fills it and goes on to the next tile, while a warp of its
// own stores it, since the issue of each box would idle the tensor cores. A block's last tile has
// nothing to hide behind, so there each warp takes the shortest way and stores its own rows.
#pragma once

#include "cuda/sm90/common/loaders.cuh"
#include "cuda/sm90/common/split.cuh"
#include "cuda/sm90/common/store.cuh"

namespace ng::sm90 {

// One warp's view of the buffers.
template <Variant kVariant>
class OutputBuffers {
 public:
  __device__ explicit OutputBuffers(const Params& params) : params_(params) {}

  // Run by each warp of the slab's warpgroup.
  template <int kSums>
  __device__ __forceinline__ void fill(int slab, int warp, const float (&sums)[kSums]) {
    if (params_.problem.epilogue.out.dtype == NG_BFLOAT16) {
      fill_as<NG_BFLOAT16>(slab, warp, sums);
    } else {
      fill_as<NG_FLOAT16>(slab, warp, sums);
    }
  }

  // Run by each warp of the slab's warpgroup, in place of `fill`.
  template <int kSums>
  __device__ __forceinline__ void store_last(const Tile& tile, int slab, int warp,
                                             const float (&sums)[kSums]) {
    int scratch = outbox_of<kVariant>(params_, warp);
    if (params_.schedule.tuning.split == 1) {
      scratch = offset(slab, 0, 0) + warp % 4 * kScratchBytes;
      if (params_.stores_by_tma) ptx::bar_sync<kUsers>(kOutputEmpty + slab);
    }
    store_own_rows(tile, slab * kSlab + warp % 4 * kWarpRows, scratch, sums);
  }

  // Run by the storing warp. It is a tile behind the consumers, and so leaves out the last.
  __device__ __forceinline__ void drain_all(const Place& place, ptx::Successor successor) const {
    ptx::prefetch_tensormap(params_.out_map);
#pragma unroll
    for (int slab = 0; slab < kVariant.slabs(); ++slab)
      ptx::bar_arrive<kUsers>(kOutputEmpty + slab);
    if (params_.zeroes_rows) zero_rows_of_no_group(params_.problem);
    Tile earlier{};
    for_each_tile(params_, place, successor, [&](const Tile& tile) {
      drain(earlier);
      earlier = tile;
    });
  }

 private:
  static constexpr int kUsers = 5;  // The warps that meet at a buffer's barriers.
  static constexpr int kCols = kVariant.buffer_cols();
  static constexpr int kBoxCols = kVariant.box_cols();
  static constexpr int kScratchBytes = kWarpRows * 128;
  static_assert(4 * kScratchBytes <= kVariant.buffer_bytes());

  __device__ __forceinline__ void drain(const Tile& tile) const {
    if (tile.col >= params_.schedule.n) return;
#pragma unroll 1
    for (int first = 0; first < kVariant.rows; first += kCols) {
#pragma unroll 1
      for (int slab = 0; slab * kSlab < tile.tokens.count; ++slab) {
        ptx::bar_sync<kUsers>(kOutputFull + slab);
        store(tile, slab, tile.col + first);
        __syncwarp();
        ptx::bar_arrive<kUsers>(kOutputEmpty + slab);
      }
    }
  }

  __device__ __forceinline__ int offset(int slab, int row, int col) const {
    return params_.layout.output + slab * kVariant.buffer_bytes() +
           buffer_offset(kBoxCols, row, col);
  }

  template <ng_dtype kType, int kSums>
  __device__ __forceinline__ void fill_as(int slab, int warp, const float (&sums)[kSums]) {
    const int row = warp % 4 * kWarpRows + lane_index() % 16;
    uint32_t start = shared_address(offset(slab, row, lane_index() / 16 * 8));
    asm volatile("" : "+r"(start));  // Or each column's address would keep a register throughout.
#pragma unroll
    for (int first = 0; first < kVariant.rows; first += kCols) {
      ptx::bar_sync<kUsers>(kOutputEmpty + slab);
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
        stage_eight<kType>(along_row(kBoxCols, start, col), sums + (first + col) / 2);
      }
      ptx::fence_proxy_async();
      ptx::bar_arrive<kUsers>(kOutputFull + slab);
    }
  }

  // Passes 64 columns at a time through `scratch`, so that the warp writes whole lines.
  template <int kSums>
  __device__ __forceinline__ void store_own_rows(const Tile& tile, int token, int scratch,
                                                 const float (&sums)[kSums]) const {
    const Matrix& out = params_.problem.epilogue.out;
    const int lane = lane_index();
    const uint32_t start = shared_address(scratch + buffer_offset(64, lane % 16, lane / 16 * 8));
    const int rows_left = tile.tokens.count - token - lane / 8;
    const int cols_left = min(kVariant.rows, params_.schedule.n - tile.col) - lane % 8 * 8;
    uint16_t* corner = out.at<uint16_t>(tile.tokens.group, tile.tokens.row + token + lane / 8, 0) +
                       (tile.col + lane % 8 * 8);
    uint32_t pairs[kSums / 2];
    round_pairs(out.dtype, sums, pairs);
#pragma unroll
    for (int first = 0; first < kVariant.rows; first += 64) {
#pragma unroll
      for (int col = 0; col < 64 && first + col < kVariant.rows; col += 16) {
        const uint32_t* four = pairs + (first + col) / 4;
        ptx::stmatrix_x4(along_row(64, start, col), {four[0], four[1], four[2], four[3]});
      }
      __syncwarp();
      uint4 vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        vectors[i] =
            read_shared<uint4>(scratch + buffer_offset(64, 4 * i + lane / 8, lane % 8 * 8));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (4 * i < rows_left && first < cols_left) {
          *reinterpret_cast<uint4*>(corner + 4 * i * out.row_stride + first) = vectors[i];
        }
      }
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
};

}  // namespace ng::sm90
