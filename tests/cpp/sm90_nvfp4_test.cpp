// The index arithmetic of Hopper's 4-bit loops.
#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "core/nvfp4.hpp"
#include "cuda/sm90/w4_stream/layout.hpp"
#include "cuda/sm90/w4_tile/layout.hpp"

namespace ng::sm90::w4 {
namespace {

TEST(Sm90Nvfp4, ALaneGathersItsByteOfEachWord) {
  const uint32_t words[] = {0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C};
  for (int lane = 0; lane < 4; ++lane) {
    EXPECT_EQ(gather_bytes(words, lane), 0x0C080400U + 0x01010101U * lane);
  }
}

TEST(Sm90Nvfp4, TokensArePairedAsWeightsAre) {
  const uint32_t words[] = {0x00010000, 0x00030002, 0x00050004, 0x00070006};
  for (int pair = 0; pair < 4; ++pair) {
    EXPECT_EQ(pair_apart(words, pair), 0x00040000U + 0x00010001U * pair);
  }
}

// wgmma takes a step's columns from two chunks in a row, and lane q's from word q of each.
TEST(Sm90Nvfp4, PermutedTokensMeetTheirWeights) {
  for (int step = 0; step < kStageK / 16; ++step) {
    for (int half = 0; half < 2; ++half) {
      EXPECT_EQ(permuted_chunk(step / 2, step % 2 * 2 + half), 2 * step + half);
    }
  }
}

TEST(Sm90Nvfp4, GatheredScalesLandWhereBulkCopiesPutThem) {
  for (const Design& design : kDesigns) {
    for (int first = 0; first < 1000; first += design.shape.rows) {
      for (int row = 0; row < design.shape.rows; ++row) {
        for (int span = 0; span < kSpans; ++span) {
          const int offset = scale_word_offset(first, row, span);
          ASSERT_EQ(offset,
                    scale_offset(ScaleLayout::k128x4, kStageRuns, first % 128 + row, 4 * span));
          ASSERT_LT(offset, design.stage_bytes() - design.code_bytes());
        }
      }
    }
  }
}

TEST(Sm90Nvfp4, ScalesPastTheEndOfKAreCleared) {
  EXPECT_EQ(scale_mask(0x7F, -3), 0U);
  EXPECT_EQ(scale_mask(0x7F, 3), 0x007F7F7FU);
  EXPECT_EQ(scale_mask(0x7F, 9), 0x7F7F7F7FU);
}

TEST(Sm90Nvfp4, EachRunOfASpanGetsTheScaleThatCoversIt) {
  const uint32_t words[] = {0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C};
  for (const int scale_k : {16, 32, 64}) {
    for (int k = 0; k < kStageK; k += kRunK) {
      const int span = k / kSpanK;
      const uint32_t four =
          scales_of_span(scale_k, span, words[scale_of_run(scale_k, 4 * span) / 4]);
      EXPECT_EQ(static_cast<int>(four >> k % kSpanK / kRunK * 8 & 0xFF), k / scale_k);
    }
  }
}

TEST(Sm90Nvfp4, HalfAWarpReadsItsBlocksFromDifferentBanks) {
  for (int span = 0; span < kSpans; ++span) {
    std::set<std::tuple<int, uint32_t>> banks;
    for (int lane = 0; lane < 32; ++lane) {
      banks.emplace(lane / 16, swizzled_offset(quad_row(lane / 4), 32 * span + lane % 4 * 8) % 128);
    }
    EXPECT_EQ(banks.size(), 32U);
  }
}

TEST(Sm90Nvfp4, AQuarterOfAWarpReadsABlockOfTokensFromDifferentBanks) {
  std::set<std::tuple<int, uint32_t>> banks;
  for (int lane = 0; lane < 32; ++lane) {
    banks.emplace(lane / 8, swizzled_offset(quad_token(lane / 4), lane % 4 * 16) % 128);
  }
  EXPECT_EQ(banks.size(), 32U);
}

TEST(Sm90Nvfp4, TheInboxLiesPastTheRingAndTheSumsAndHoldsEveryRank) {
  for (const StreamDesign& design : kStreamDesigns) {
    for (int split = 2; split <= NG_MAX_CLUSTER; ++split) {
      const StreamTuning tuning{.rows = kSlab, .teams = 2, .split = split, .stages = 2};
      const StreamLayout layout = stream_layout(design, tuning, false);
      EXPECT_EQ(design.token_bytes() % 1024, 0);
      EXPECT_EQ(layout.stage_bytes % 1024, 0);
      EXPECT_GE(layout.inbox, kStreamRing + tuning.stages * layout.stage_bytes);
      EXPECT_GT(static_cast<uint32_t>(layout.inbox),
                layout.sums + sums_offset(design.tokens, tuning.consumer_warps() - 1,
                                          design.tokens - 1, kSlab - 1));
      const int last = design.tokens - 1;
      EXPECT_EQ(layout.inbox + (last - last % split + split) * kInboxPitch, layout.total);
    }
  }
}

TEST(Sm90Nvfp4, AWarpLeavesItsSumsInDifferentBanks) {
  std::set<uint32_t> banks;
  for (int lane = 0; lane < 32; ++lane) {
    banks.insert(sums_offset(16, 0, lane % 4 * 2, quad_row(lane / 4)) / 4 % 32);
  }
  EXPECT_EQ(banks.size(), 32U);
}

// Matrix i of a store holds the rows 8 * (i % 2) on, and the tokens 8 * (i / 2) on.
TEST(Sm90Nvfp4, TransposedStoresFillTheOutputBox) {
  std::set<uint32_t> offsets;
  for (int thread = 0; thread < 128; ++thread) {
    for (int token = 0; token < 128; token += 16) {
      const int matrix = thread % 32 / 8;
      const uint32_t offset = output_offset(thread / 32, thread % 32, token);
      EXPECT_EQ(offset, swizzled_offset(token + matrix / 2 * 8 + thread % 8,
                                        2 * (thread / 32 * 16 + matrix % 2 * 8)));
      offsets.insert(offset);
    }
  }
  EXPECT_EQ(offsets.size(), 128U * 8);
}

TEST(Sm90Nvfp4, SwappedStoresFillTheBuffer) {
  for (const Design& design : kDesigns) {
    if (!design.can_swap()) continue;
    std::set<uint32_t> offsets;
    for (int thread = 0; thread < 128; ++thread) {
      for (int token = 0; token < design.buffer_tokens(); token += 16) {
        offsets.insert(swapped_output_offset(design.box_cols(), thread / 32, thread % 32, token));
      }
    }
    EXPECT_EQ(16 * offsets.size(), static_cast<size_t>(design.buffer_bytes()));
    EXPECT_EQ(*offsets.rbegin() + 16, static_cast<uint32_t>(design.buffer_bytes()));
  }
}

TEST(Sm90Nvfp4, SwizzledTilesAreAligned) {
  for (const Design& design : kDesigns) {
    const SharedLayout layout = shared_layout(design, {.rows = design.shape.rows, .stages = 3});
    for (const int bytes : {design.token_ring(), design.span_bytes(), design.weight_ring(),
                            design.stage_bytes(), design.buffer_bytes(), layout.output}) {
      EXPECT_EQ(bytes % 1024, 0);
    }
  }
}

}  // namespace
}  // namespace ng::sm90::w4
