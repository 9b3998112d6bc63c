// A stage of the 4-bit tile loop on FP8 tensor cores, for MXFP4 weights and FP8 tokens.
//
// Each span of 128 is summed alone, and promoted under the tokens' scales and the greatest of each
// row's four. If a scale in any row of the warpgroup lies too far below that, no table is exact,
// and each block of 32 is promoted alone.
#pragma once

#include "cuda/ptx/vote.cuh"
#include "cuda/sm90/w4_tile/loaders.cuh"

namespace ng::sm90::w4 {

template <Design kDesign>
class Fp8Stage {
 public:
  static constexpr int kSums = kDesign.shape.tokens / 2;

  // The thread has `row` and the eighth after it, whose first words of scales are at `scale_words`.
  __device__ Fp8Stage(const WeightStage<kDesign>& weights, TokenSlot<kDesign>& tokens, int row,
                      const int (&scale_words)[2])
      : weights_(weights), tokens_(tokens), row_(row), scale_words_(scale_words) {}

  // `blocks` of K are left from the stage's start on, and `rows` of w from the tile's.
  __device__ __forceinline__ void add(int blocks, int rows, float (&total)[kSums]) {
    weights_.barriers().wait_full();
#pragma unroll 1
    for (int span = 0; span < kStageBlocks / kBlocks; ++span, tokens_.advance()) {
      // Past K, the first scale of the span stands in, or else zero.
      const int count = min(blocks - span * kBlocks, kBlocks);
      const uint32_t selector = count > 0 ? 0x3210 & ((1 << 4 * count) - 1) : 0x4444;
      Window windows[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int place = weights_.scales() + scale_words_[i] + span * kScaleWordsBytes;
        windows[i] = Decoder::window(ptx::prmt(read_shared<uint32_t>(place), 0, selector));
      }
      // Rows past N have stale scales, which must not choose how the others are rounded.
      const bool fits =
          (row_ >= rows || windows[0].holds_all()) && (row_ + 8 >= rows || windows[1].holds_all());
      const bool is_wide = ptx::bar_red_or<4>(kFirstVote + row_ / kSlab, !fits);
      tokens_.barriers().wait_full();
      if (is_wide) [[unlikely]] {
        add_apart(span, windows, total);
      } else {
        add_together(span, windows, total);
      }
      ptx::mbarrier_arrive(tokens_.barriers().empty());
    }
    ptx::mbarrier_arrive(weights_.barriers().empty());
  }

 private:
  using Decoder = DecoderOf<kDesign>;
  using Window = typename Decoder::Window;
  static constexpr int kBlocks = 4;     // Of a span.
  static constexpr int kFirstVote = 8;  // A named barrier, after those of the output.

  __device__ __forceinline__ void add_together(int span, const Window (&windows)[2],
                                               float (&total)[kSums]) const {
    float partial[kSums];
    uint32_t a[kBlocks][4];
    ptx::pin(partial);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto drop = [&](int i) { return ptx::prmt(windows[i].drops, 0, 0x4440 + block); };
      widen(span * kBlocks + block, drop(0), drop(1), a[block]);
      start(partial, a[block], block, block > 0);
    }
    promote(partial, windows[0].top, windows[1].top, total);
  }

  __device__ __forceinline__ void add_apart(int span, const Window (&windows)[2],
                                            float (&total)[kSums]) const {
#pragma unroll 1
    for (int block = 0; block < kBlocks; ++block) {
      const auto own = [&](int i) {
        return windows[i].top - (windows[i].drops >> 8 * block & 0xFF);
      };
      float partial[kSums];
      uint32_t a[4];
      widen(span * kBlocks + block, 0, 0, a);
      ptx::pin(partial);
      start(partial, a, block, false);
      promote(partial, own(0), own(1), total);
    }
  }

  // A lane has four elements from each half of a block.
  __device__ __forceinline__ void widen(int block, uint32_t drop, uint32_t next_drop,
                                        uint32_t (&a)[4]) const {
    const int first = weights_.codes() + swizzled_offset(row_, 16 * block) + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto codes = read_shared<uint16_t>(first + i % 2 * 8 * kStageRowBytes + i / 2 * 8);
      a[i] = Decoder::four(codes, i % 2 == 0 ? drop : next_drop);
    }
    ptx::pin(a);
  }

  __device__ __forceinline__ void start(float (&partial)[kSums], const uint32_t (&a)[4], int block,
                                        bool adds) const {
    ptx::wgmma_fence();
    ptx::wgmma<NG_FLOAT8_E4M3>(
        partial, a, matrix_descriptor(tokens_.descriptor() + block * 32 / kDescriptorUnit), adds);
    ptx::wgmma_commit_group();
  }

  // A block of zeros may have any scale, whose product with a token's could overflow.
  __device__ __forceinline__ void promote(float (&partial)[kSums], uint32_t top, uint32_t next_top,
                                          float (&total)[kSums]) const {
    const float rows[] = {Decoder::scale(top), Decoder::scale(next_top)};
    const int first = tokens_.scales() + token_scale_offset(lane_index() % 4 * 2);
    ptx::wgmma_wait_group<0>();
    ptx::pin(partial);
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      const auto four = read_shared<float4>(first + token_scale_offset(2 * i));
      const float tokens[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float sum = __fmul_rn(rows[j / 2 % 2], partial[i + j]);
        total[i + j] = fmaf(tokens[j / 4 * 2 + j % 2], sum, total[i + j]);
      }
    }
  }

  const WeightStage<kDesign>& weights_;
  TokenSlot<kDesign>& tokens_;
  const int row_;
  const int (&scale_words_)[2];
};

}  // namespace ng::sm90::w4
