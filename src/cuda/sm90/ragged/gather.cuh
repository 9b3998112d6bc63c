// Tokens that lie anywhere in x. Hopper's TMA cannot gather, so they come by cp.async, swizzled as
// TMA would. An index leads only to a row of x, whatever it holds.
#pragma once

#include "core/gemm_problem.hpp"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/common/ring.cuh"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90::ragged {

// Past the tile's last token, that one's again.
__device__ __forceinline__ uint32_t source_of(const Gather& gather, const TokenTile& tile,
                                              int token) {
  return gather.clamped(gather.rows[tile.row + min(token, tile.count - 1)]);
}

// One warp's share of the codes. An instruction copies four rows of a stage, and the warps take
// turns, so that a lane's rows are eight apart and all have one swizzle.
//
// While wgmmas run, a copy holds the registers of its address for some 80 cycles, and ptxas would
// give all copies the same ones. So a lane walks several pointers, from each row to a later one.
class Gatherer {
 public:
  __device__ __forceinline__ void start_tile(const Gather& gather, const TokenTile& tile,
                                             int warp) {
    count_ = uniform(tile.count);
    const int lane = ptx::fresh_thread_index() % 32;
    // The eight lanes of a row read its numbers between them.
#pragma unroll
    for (int first = 0; first < kWords; first += 8) {
      const int token = first_token(warp, lane) + 2 * kStep * (first + lane % 8);
      const uint32_t own = source_of(gather, tile, token) | source_of(gather, tile, token + kStep)
                                                                << 16;
#pragma unroll
      for (int i = 0; i < 8; ++i) steps_[first + i] = __shfl_sync(~0U, own, i, 8);
    }
#pragma unroll
    for (int word = kWords - 1; word >= kChains / 2; --word) {
      steps_[word] = __vsub2(steps_[word], steps_[word - kChains / 2]);
    }
  }

  // Each lane arrives on `full` once its copies have landed.
  __device__ __forceinline__ void copy(const Matrix& codes, int col, int warp, uint32_t stage,
                                       uint32_t full) {
    const int lane = ptx::fresh_thread_index() % 32;
    const int own_col = lane % 8 * 16;
    const uint32_t target = stage + swizzled_offset(first_token(warp, lane), own_col);
    const uint8_t* first = static_cast<const uint8_t*>(codes.data) + (col + own_col);
    // Hiding how the terms were made leaves one instruction for a row's address.
    asm volatile("" : "+l"(first));
    const uint8_t* rows[kChains];
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      if (i > 0 && i % 4 == 0 && i * kStep >= count_) break;
      uint32_t& word = steps_[i / 2];
      ptx::pin(word);  // Or each half would keep a register throughout.
      const auto step = static_cast<int32_t>(ptx::prmt(word, 0, i % 2 == 0 ? 0x9910 : 0xBB32));
      const auto pitch = static_cast<int32_t>(ptx::opaque(static_cast<uint32_t>(codes.row_stride)));
      const uint8_t*& row = rows[i % kChains];
      row = (i < kChains ? first : row) + int64_t{step} * pitch;
      asm volatile("" : "+l"(row));
      ptx::cp_async_16(target + i * kStep * kStageRowBytes, row);
    }
    ptx::cp_async_mbarrier_arrive_noinc(full);
  }

 private:
  static constexpr int kStep = 4 * kGatherWarps;
  static constexpr int kWords = kVariant.tokens / kStep / 2;
  static constexpr int kChains = 4;
  static_assert(kStep == 8);

  __device__ static int first_token(int warp, int lane) { return 4 * warp + lane / 8; }

  uint32_t steps_[kWords];  // In rows, two to a word.
  int count_;
};

// The tokens' scales. A lane copies one stage's, for every fourth token.
class ScaleGatherer {
 public:
  __device__ __forceinline__ void start_tile(const Gather& gather, const TokenTile& tile) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      sources_[run] = source_of(gather, tile, 32 * run + lane_index());
    }
  }

  // The whole warp calls it, for the slot whose first stage is `block` along K.
  __device__ __forceinline__ void copy(const Matrix& scales, const TokenTile& tile, int block,
                                       bool has_stage, uint32_t slot) const {
    const int stage = lane_index() % kSlotStages;
    const int first = lane_index() / kSlotStages;
    const float* column = scales.at<float>(0, 0, block + stage);
    const auto pitch = static_cast<uint32_t>(scales.row_stride);
    slot += token_scale_offset(stage, 0, scale_lead(tile.row) + first);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run >= tile.count) break;
      const uint32_t target = slot + token_scale_offset(0, run / 4, run % 4 * 32);
#pragma unroll 4
      for (int token = 0; token < 32; token += 32 / kSlotStages) {
        const uint32_t source = __shfl_sync(~0U, sources_[run], token + first);
        if (has_stage) ptx::cp_async_4(target + 4 * token, column + uint64_t{source} * pitch);
      }
    }
  }

 private:
  static constexpr int kRuns = kVariant.tokens / 32;

  uint32_t sources_[kRuns];
};

}  // namespace ng::sm90::ragged
