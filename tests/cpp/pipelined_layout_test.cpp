// The pipelined GEMM's widening and index arithmetic, against the formats and PTX's definitions.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "core/nvfp4.hpp"
#include "cuda/portable/pipelined_layout.hpp"
#include "cuda/portable/tile_order.hpp"
#include "cuda/portable/widen.hpp"

namespace ng::portable {
namespace {

uint16_t half_of(uint32_t pair, int half) { return static_cast<uint16_t>(pair >> 16 * half); }

TEST(Widen, EveryPairOfE4m3CodesIsExactOrNan) {
  for (uint32_t codes = 0; codes < 0x10000; ++codes) {
    const uint32_t others = ~codes & 0xFFFF;
    const uint32_t pair = widen_e4m3(codes | others << 16, 0);
    ASSERT_EQ(widen_e4m3(codes << 16 | others, 1), pair);
    for (int half = 0; half < 2; ++half) {
      const float expected = e4m3_to_float(static_cast<uint8_t>(codes >> 8 * half));
      const float found = f16_to_float(half_of(pair, half)) * kE4m3Deficit;
      if (std::isnan(expected)) {
        ASSERT_TRUE(std::isnan(found)) << codes;
        break;
      }
      ASSERT_EQ(float_to_bits(found), float_to_bits(expected)) << codes;
    }
  }
}

TEST(Widen, EveryPairOfE2m1CodesIsExact) {
  for (uint32_t codes = 0; codes < 0x100; ++codes) {
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t word = ~((codes ^ 0xFF) << 8 * pair);
      for (int half = 0; half < 2; ++half) {
        const double expected = e2m1_to_float(codes >> 4 * half);
        ASSERT_EQ(f16_to_float(half_of(widen_e2m1<false>(word, pair), half)) * 0x1p14, expected);
        ASSERT_EQ(bf16_to_float(half_of(widen_e2m1<true>(word, pair), half)) * 0x1p126, expected);
      }
    }
  }
}

// Which (slab, row, byte) the copies leave at each offset. They go chunk by chunk along a row.
using Origin = std::tuple<int, int, int>;
std::map<int, Origin> copied(const OperandLayout& layout) {
  std::map<int, Origin> memory;
  for (int row = 0; row < layout.rows; ++row) {
    for (int byte = 0; byte < 16 * layout.row_chunks(); ++byte) {
      const int offset = layout.chunk_offset(row % 8, byte / 16) + row / 8 * 8 * layout.row_bytes();
      memory[offset + byte % 16] = {byte / layout.row_bytes(), row, byte % layout.row_bytes()};
    }
  }
  return memory;
}

std::vector<OperandLayout> every_layout() {
  std::vector<OperandLayout> layouts;
  std::set<Origin> seen;
  for (int index = 0; index < kVariantCount; ++index) {
    for (const OperandLayout layout : {variant_at(index).w(), variant_at(index).x()}) {
      if (seen.emplace(layout.bits, layout.rows, layout.slabs).second) layouts.push_back(layout);
    }
  }
  return layouts;
}

TEST(PipelinedLayout, EachLaneReadsTheElementsThatTheMmaExpects) {
  for (const OperandLayout& layout : every_layout()) {
    const std::map<int, Origin> memory = copied(layout);
    ASSERT_EQ(static_cast<int>(memory.size()), layout.rows * layout.slabs * layout.row_bytes());
    ASSERT_LT(memory.rbegin()->first, layout.bytes());
    const int slab = layout.slabs - 1;
    const int row = layout.rows - 16;
    const auto at = [&](Place place, int byte) {
      return memory.at(row * layout.row_bytes() + layout.offset(slab, place) + byte);
    };
    for (int lane = 0; lane < 32; ++lane) {
      const int g = lane / 4;
      const int t = lane % 4;
      const Place run = run_source(lane, layout.bits);
      for (int byte = 0; byte < 2 * layout.bits; ++byte) {
        ASSERT_EQ(at({run.row, run.byte + byte / 16 * 16}, byte % 16),
                  Origin(slab, row + g, 16 * t * layout.bits / 8 + byte));
      }
      // ldmatrix gives register r of a lane word t of the row at which lane 8r + g points.
      for (int r = 0; r < 4 && layout.bits >= 8; ++r) {
        for (int step = 0; step < layout.row_bytes() / 32; ++step) {
          ASSERT_EQ(at(a_fragment_source(8 * r + g, step), 4 * t),
                    Origin(slab, row + g + r % 2 * 8, 32 * step + r / 2 * 16 + 4 * t));
          ASSERT_EQ(at(b_fragment_source(8 * (step % 2 * 2 + r % 2) + g, step / 2), 4 * t),
                    Origin(slab, row + g, 32 * step + r % 2 * 16 + 4 * t));
        }
      }
    }
  }
}

// The lanes that together move 128 bytes, `bytes` each, touch every bank.
template <class OffsetOf>
bool is_free_of_conflicts(int bytes, OffsetOf offset_of) {
  for (int first = 0; first < 32; first += 128 / bytes) {
    std::set<int> banks;
    for (int lane = first; lane < first + 128 / bytes; ++lane) {
      if (offset_of(lane) % bytes != 0 || !banks.insert(offset_of(lane) % 128).second) return false;
    }
  }
  return true;
}

TEST(PipelinedLayout, NoAccessHasABankConflict) {
  for (const OperandLayout& layout : every_layout()) {
    const int slab = layout.slabs - 1;
    const int chunks = layout.row_chunks();
    EXPECT_TRUE(is_free_of_conflicts(
        16, [&](int lane) { return layout.chunk_offset(lane / chunks, lane % chunks); }));
    EXPECT_TRUE(is_free_of_conflicts(std::min(16, 2 * layout.bits), [&](int lane) {
      return layout.offset(slab, run_source(lane, layout.bits));
    }));
    if (layout.bits == 4) continue;
    EXPECT_TRUE(is_free_of_conflicts(
        16, [&](int lane) { return layout.offset(slab, a_fragment_source(lane, 1)); }));
    EXPECT_TRUE(is_free_of_conflicts(
        16, [&](int lane) { return layout.offset(slab, b_fragment_source(lane, 0)); }));
  }
  for (int index = 0; index < kVariantCount; ++index) {
    EXPECT_TRUE(is_free_of_conflicts(4, [&](int lane) {
      return 4 * (sum_token(lane, 0) * variant_at(index).sum_pitch() + sum_row(lane, 0));
    }));
  }
}

TEST(PipelinedLayout, WarpsShareOutTheRowsAndTheTurns) {
  for (int index = 0; index < kVariantCount; ++index) {
    const Variant variant = variant_at(index);
    std::set<std::pair<int, int>> covered;
    for (int warp = 0; warp < variant.warps; ++warp) {
      const WarpPlace place = variant.place_of(warp);
      ASSERT_TRUE(place.row % kWarpRows == 0 && place.row < variant.rows);
      ASSERT_LT(place.way, variant.ways());
      covered.emplace(place.row, place.way);
    }
    EXPECT_EQ(static_cast<int>(covered.size()) * kWarpRows, variant.rows * variant.ways());
  }
}

TEST(TileOrder, VisitsEveryTileOnce) {
  GemmProblem problem;
  problem.n = 70;
  for (const int64_t m : {1, 16 * 16, 16 * 16 + 1, 1000}) {
    problem.m = m;
    std::vector<TokenTile> tiles;
    for (int row = 0; row < m; row += 16) tiles.push_back({row % 3, row, piece_length(m, row, 16)});
    auto size = static_cast<int32_t>(tiles.size());
    for (const TokenTileList& list : {TokenTileList{}, TokenTileList{&size, tiles.data()}}) {
      const TileOrder<16, 32> order(problem, list);
      std::vector<int> visits(m * problem.n);
      for (int64_t index = 0; index < order.count(); ++index) {
        const OutputTile tile = order[index];
        ASSERT_EQ(tile.group, list.size == nullptr ? 0 : tile.row % 3);
        for (int i = 0; i < tile.rows * tile.cols; ++i) {
          ++visits.at((tile.row + i / tile.cols) * problem.n + tile.col + i % tile.cols);
        }
      }
      EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
    }
  }
}

TEST(TileOrder, CoordinatesDoNotWrap) {
  const TokenTileList dense;
  GemmProblem problem;
  for (const auto& [m, n] :
       {std::pair<int64_t, int64_t>{kMaxExtent - 1, 4094}, {4095, kMaxExtent - 2}}) {
    problem.m = m;
    problem.n = n;
    const TileOrder<16, 32> order(problem, dense);
    const OutputTile last = order[order.count() - 1];
    EXPECT_EQ(std::tuple(last.row, last.rows, last.col, last.cols),
              std::tuple(m - 15, 15, n - 30, 30));
  }
}

}  // namespace
}  // namespace ng::portable
