// out = x * w^T for NVFP4 operands, on an instruction that applies the block scales itself.
//
// All threads copy stages of 128 of K into a ring with cp.async, `stages - 1` ahead of the
// products. One barrier for each stage says both that it has arrived and that the one before it is
// free. What lies outside the matrices arrives as zeros, so padding bytes of the scales are never
// used.
//
// `Mma::run` is the instruction, or a model of it that other GPUs can run.
#pragma once

#include "core/nvfp4.hpp"
#include "core/output_tile.hpp"
#include "cuda/common/epilogue.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm120/layout.hpp"

namespace ng::sm120 {

// One thread's copies of the tile's kRows rows of one operand, from row kFirst of a stage on.
template <int kTileIndex, int kFirst, int kRows>
class Loader {
 public:
  __device__ Loader(const Operand& operand, int64_t group, int64_t first_row, int rows, int k)
      : rows_(rows), k_(k), pitch_(operand.codes.row_stride) {
    const ScaleLayout layout = operand.scale_layout;
    codes_ = operand.codes.at<uint8_t>(group, first_row, 0);
    scales_ =
        scale_address(operand.scales, layout, group, first_row + min(scale_row(), rows - 1), 0);
    scale_step_ = static_cast<int>(scale_offset(layout, 0, 0, 4));
  }

  // A copy of no bytes still gets an address inside the operand.
  __device__ void copy(uint8_t* stage, int index) const {
    constexpr Tile kTile = kTiles[kTileIndex];
    constexpr int kRowsAtOnce = kTile.threads() / kPieces;
    static_assert(kRows % kRowsAtOnce == 0 && kRows * kSteps <= kTile.threads());
    const int piece = static_cast<int>(threadIdx.x % kPieces);
    const int start = index * kRowBytes + piece * 16;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int row = static_cast<int>(threadIdx.x / kPieces) + i * kRowsAtOnce;
      const int bytes = row < rows_ ? min(max(k_ / 2 - start, 0), 16) : 0;
      ptx::cp_async_16(ptx::address_of(stage + piece_offset(kFirst + row, piece)),
                       bytes > 0 ? codes_ + row * pitch_ + start : codes_, bytes);
    }
    if (threadIdx.x >= kRows * kSteps) return;
    const int step = static_cast<int>(threadIdx.x / kRows);
    const int word = index * kSteps + step;
    const int bytes = scale_row() < rows_ ? min(max(k_ / kNvfp4Block - 4 * word, 0), 4) : 0;
    ptx::cp_async_4(ptx::address_of(stage + kTile.scale_offset(kFirst + scale_row(), step)),
                    bytes > 0 ? scales_ + int64_t{word} * scale_step_ : scales_, bytes);
  }

 private:
  __device__ static int scale_row() { return static_cast<int>(threadIdx.x % kRows); }

  int rows_;
  int k_;
  int64_t pitch_;
  const uint8_t* codes_;
  const uint8_t* scales_;
  int scale_step_;
};

// A warp's part of the tile, as fragments of 16 tokens by 8 columns.
template <int kTileIndex, class Mma>
class Accumulator {
 public:
  __device__ void add(const uint8_t* stage) {
    constexpr Tile kTile = kTiles[kTileIndex];
    const int w_row = kTile.tokens + col_;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // The instruction's scales are unsigned, and their top bit must be 0.
      const auto scales = [&](int row) {
        return *reinterpret_cast<const uint32_t*>(stage + kTile.scale_offset(row, step)) &
               0x7F7F7F7F;
      };
      uint32_t x[kDown][4];
      uint32_t x_scales[kDown];
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const int row = token_ + 16 * i;
        ptx::ldmatrix_x4(x[i], stage + piece_offset(row + lane_ % 16, 2 * step + lane_ / 16));
        x_scales[i] = scales(row + lane_ / 4 + 8 * (lane_ % 2));
      }
#pragma unroll
      for (int j = 0; j < kAcross; j += 2) {
        const int row = w_row + 8 * j;
        uint32_t w[4];
        ptx::ldmatrix_x4(
            w, stage + piece_offset(row + lane_ % 8 + 8 * (lane_ / 16), 2 * step + lane_ / 8 % 2));
        const uint32_t w_scales[2] = {scales(row + lane_ / 4), scales(row + 8 + lane_ / 4)};
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          Mma::run(sums_[i][j], x[i], w[0], w[1], x_scales[i], w_scales[0]);
          Mma::run(sums_[i][j + 1], x[i], w[2], w[3], x_scales[i], w_scales[1]);
        }
      }
    }
  }

  __device__ void store(const Epilogue& epilogue, const OutputTile& tile, bool paired) const {
    const float alpha = alpha_of(epilogue, tile.group);
    const int col = col_ + TileFragment::first_col(lane_);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const int token = token_ + 16 * i + TileFragment::first_token(lane_);
      const Corner corner{static_cast<int>(tile.group), static_cast<int>(tile.row) + token,
                          static_cast<int>(tile.col) + col, tile.rows - token, tile.cols - col};
      float sums[4 * kAcross];
#pragma unroll
      for (int j = 0; j < 4 * kAcross; ++j) sums[j] = sums_[i][j / 4][j % 4];
      finish<TileFragment>(epilogue, paired, corner, alpha, sums);
    }
  }

 private:
  static constexpr int kWarpsAcross = kTiles[kTileIndex].warps_across;
  static constexpr int kDown = kTiles[kTileIndex].tokens / kTiles[kTileIndex].warps_down / 16;
  static constexpr int kAcross = kTiles[kTileIndex].cols / kWarpsAcross / 8;

  const int lane_ = static_cast<int>(threadIdx.x % 32);
  const int token_ = static_cast<int>(threadIdx.x / 32 / kWarpsAcross) * kDown * 16;
  const int col_ = static_cast<int>(threadIdx.x / 32 % kWarpsAcross) * kAcross * 8;
  float sums_[kDown][kAcross][4] = {};
};

template <int kTileIndex>
using TilesOf = DenseTiles<kTiles[kTileIndex].tokens, kTiles[kTileIndex].cols>;

template <int kTileIndex>
inline constexpr int kThreads = kTiles[kTileIndex].threads();

template <int kTileIndex, class Mma>
__global__ void __launch_bounds__(kThreads<kTileIndex>, 1)
    nvfp4_gemm_kernel(const GemmProblem problem, bool paired, const ptx::Successor successor) {
  constexpr Tile kTile = kTiles[kTileIndex];
  extern __shared__ uint4 shared[];
  const auto stage = [&](int index) {
    return reinterpret_cast<uint8_t*>(shared) + index % kTile.stages * kTile.stage_bytes();
  };
  const TilesOf<kTileIndex> tiles{problem.m, problem.n};
  const auto k = static_cast<int>(problem.k);
  const int k_stages = ceil_div(k, kStageK);
  ptx::follow_earlier_grid(successor);

  for (int64_t next = blockIdx.x; next < problem.grouping.groups * tiles.count();
       next += gridDim.x) {
    OutputTile tile = tiles[next % tiles.count()];
    tile.group = next / tiles.count();
    const Loader<kTileIndex, 0, kTile.tokens> x(problem.x, tile.group, tile.row, tile.rows, k);
    const Loader<kTileIndex, kTile.tokens, kTile.cols> w(problem.w, tile.group, tile.col, tile.cols,
                                                         k);
    const auto request = [&](int index) {
      if (index < k_stages) {
        x.copy(stage(index), index);
        w.copy(stage(index), index);
      }
      ptx::cp_async_commit();
    };

    Accumulator<kTileIndex, Mma> sums;
#pragma unroll 1
    for (int index = 0; index < kTile.stages - 1; ++index) request(index);
#pragma unroll 1
    for (int index = 0; index < k_stages; ++index) {
      ptx::cp_async_wait<kTile.stages - 2>();
      __syncthreads();
      request(index + kTile.stages - 1);
      sums.add(stage(index));
    }
    sums.store(problem.epilogue, tile, paired);
    __syncthreads();  // The next tile's first copies overwrite stages that others may still read.
  }
}

template <int kTileIndex, class Mma>
Status launch_tile(const GemmProblem& problem, const Launch& launch) {
  constexpr Tile kTile = kTiles[kTileIndex];
  const bool paired = has_whole_vectors(problem.epilogue.out, problem.n, 2);
  const int64_t tiles = problem.grouping.groups * TilesOf<kTileIndex>{problem.m, problem.n}.count();
  return cuda::launch_kernel<nvfp4_gemm_kernel<kTileIndex, Mma>>(
      {cuda::blocks_for(tiles, launch.target), kTile.threads(), kTile.shared_bytes()}, launch,
      problem, paired);
}

template <class Mma>
Status launch_gemm(const GemmProblem& problem, const Config& config, const Launch& launch) {
  return config.values[0] == kTiles[0].tokens ? launch_tile<0, Mma>(problem, launch)
                                              : launch_tile<1, Mma>(problem, launch);
}

}  // namespace ng::sm120
