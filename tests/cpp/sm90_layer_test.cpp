// The layer loop's arithmetic and its shared memory, run as host code.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>
#include <vector>

#include "core/quant_arithmetic.hpp"
#include "cuda/sm90/layer/layout.hpp"
#include "cuda/sm90/layer/scaler.hpp"

namespace ng::sm90::layer {
namespace {

// FP16's mantissas include BF16's. The exponents give the largest codes, others, and subnormal
// ones.
TEST(ShortScaler, GivesTheCodesOfADivision) {
  for (int amax = 1024; amax < 2048; ++amax) {
    const auto largest = static_cast<float>(amax);
    const float scale = scale_from_amax(float_to_bits(largest), NG_SCALE_AMAX, false);
    ASSERT_EQ(ShortScaler::scale_of(largest), scale);
    for (int mantissa = 1024; mantissa < 2048; ++mantissa) {
      const auto value = static_cast<float>(mantissa);
      for (int ulps = -2; ulps <= 2; ++ulps) {
        const ShortScaler scaler(scale, bits_to_float(float_to_bits(1 / scale) + ulps));
        // An equal quotient has equal codes at every exponent.
        if (scaler.divide(value) == value / scale) continue;
        for (int exponent = value > largest ? 1 : 0; exponent < 20; ++exponent) {
          const float smaller = std::ldexp(value, -exponent);
          ASSERT_EQ(float_to_e4m3(scaler.divide(smaller)), float_to_e4m3(smaller / scale));
        }
      }
    }
  }
}

TEST(ShortScaler, LeavesExtremesToTheGeneralOne) {
  for (const float amax : {0.0F, 1e-15F, 1.0F, 1e15F}) {
    EXPECT_TRUE(ShortScaler::takes(float_to_bits(amax))) << amax;
  }
  for (const float amax : {1e-40F, 1e-16F, 1e16F, INFINITY, NAN}) {
    EXPECT_FALSE(ShortScaler::takes(magnitude_bits(amax))) << amax;
  }
  EXPECT_EQ(ShortScaler::scale_of(0), 1);
}

TEST(LayerLoop, SharesCoverTheWholeInOrder) {
  for (int split = 1; split <= kMostSplit; ++split) {
    for (int whole = 0; whole <= 512; ++whole) {
      int end = 0;
      for (int rank = 0; rank < split; ++rank) {
        const Span share = share_of(whole, Divisor(split), rank);
        ASSERT_EQ(share.begin, end);
        ASSERT_LE(share.count, ceil_div(whole, split));
        end = share.end();
      }
      ASSERT_EQ(end, whole);
    }
  }
}

TEST(LayerLoop, AnEntryHasAPlaceForEachRow) {
  std::set<int> offsets;
  for (int row = 0; row < kSlab; ++row) {
    offsets.insert(entry_offset(row));
    if (row % 16 < 8) {
      EXPECT_EQ(entry_offset(row + 8), entry_offset(row) + 4);
    }
  }
  EXPECT_EQ(offsets.size(), kSlab);
  EXPECT_LT(*offsets.rbegin(), kEntryBytes);
}

TEST(LayerLoop, OnlyTheUnitsOverlapTheRing) {
  std::mt19937 random(0);
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  for (int trial = 0; trial < 20000; ++trial) {
    const int tokens = kTileTokens[between(0, kTileTokens.size() - 1)];
    const int blocks = between(1, 60);
    const Needs needs{.role = static_cast<Role>(between(0, 2)),
                      .x_rows = between(1, 40),
                      .blocks = blocks,
                      .k_blocks = blocks * between(1, kMostSplit),
                      .planes = between(0, 2),
                      .weight_bytes = 2 * between(0, 2),
                      .has_tables = between(0, 1) == 1,
                      .entries = between(1, 64),
                      .inboxes = between(1, 2)};
    const int rows = 8 * between(1, 8);
    const int stages = between(1, kMostStages);
    const Layout at = layout_of(needs, tokens, rows, stages, 232448);

    ASSERT_LE(kRingBarriers + stages * kPairBytes, kFirstFree);
    ASSERT_GE(at.inboxes, stage_scales(needs.role) + stages * kStageScaleBytes);
    ASSERT_GE(at.row_terms, at.inboxes + needs.inboxes * needs.entries * kEntryBytes);
    ASSERT_GE(at.x_scales, at.table(2, needs.x_rows));
    ASSERT_GE(at.scale_pitch, round_up(blocks, kStageBlocks));
    ASSERT_GE(at.codes, at.x_scales + 4 * needs.x_rows * at.scale_pitch);
    ASSERT_GE(at.pitch, needs.x_rows);
    ASSERT_GE(at.ring, at.codes + blocks * 8 * at.pitch * 16);
    ASSERT_GE(at.units, at.ring + at.free_stages * at.stage_bytes);
    ASSERT_GE(at.norm_weight, at.units + needs.planes * needs.x_rows * blocks * kUnitBytes);
    ASSERT_GE(at.total, at.norm_weight + blocks * kScaleBlock * needs.weight_bytes);
    ASSERT_EQ(at.ring % 1024, 0);
    ASSERT_EQ((at.inboxes | at.x_scales | at.codes | at.units | at.norm_weight) % 16, 0);

    // The last that wgmma reads of each operand.
    const int last_block = at.ring + stages * at.stage_bytes - rows * kStageRowBytes;
    ASSERT_GE(at.total, last_block + kSlab * kStageRowBytes);
    const int last_sixteen = round_up(blocks, kStageBlocks) * 8 - 1;
    ASSERT_GE(at.total, at.codes + 16 * (last_sixteen * at.pitch + needs.x_rows - 1 + tokens));
  }
}

}  // namespace
}  // namespace ng::sm90::layer
