// The pipelined GEMM's index arithmetic, against PTX's definitions.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "core/nvfp4.hpp"
#include "cuda/portable/pipelined_layout.hpp"
#include "cuda/portable/pipelined_shares.hpp"
#include "cuda/portable/tile_order.hpp"

namespace ng::portable {
namespace {

// Which (row, byte) of the tile the copies leave at each offset. They go chunk by chunk, and split
// each row into a thread's part and a pass's.
using Origin = std::pair<int, int>;
std::map<int, Origin> copied(const OperandLayout& layout, int threads) {
  std::map<int, Origin> memory;
  for (int first = 0; first < layout.rows; first += threads / layout.row_chunks()) {
    for (int byte = 0; byte < 16 * threads; ++byte) {
      const Place own{byte / layout.row_bytes(), byte % layout.row_bytes() / 16 * 16};
      const int offset = layout.lane_offset(own, {first, 0}) + layout.known_offset({first, 0});
      memory[offset + byte % 16] = {layout.source_row(own.row) + layout.source_row(first),
                                    byte % layout.row_bytes()};
    }
  }
  return memory;
}

// Each with the threads that copy it.
std::vector<std::pair<OperandLayout, int>> every_layout() {
  std::vector<std::pair<OperandLayout, int>> layouts;
  std::set<std::array<int, 6>> seen;
  for (int index = 0; index < kVariantCount; ++index) {
    const int threads = 32 * variant_at(index).team_warps();
    for (const OperandLayout layout : {variant_at(index).w(), variant_at(index).x()}) {
      if (seen.insert({layout.bits, layout.rows, layout.slabs, layout.lane_groups, layout.lane_rows,
                       threads})
              .second) {
        layouts.emplace_back(layout, threads);
      }
    }
  }
  return layouts;
}

TEST(PipelinedLayout, EachLaneReadsTheElementsThatTheMmaExpects) {
  for (const auto& [layout, threads] : every_layout()) {
    const std::map<int, Origin> memory = copied(layout, threads);
    ASSERT_EQ(static_cast<int>(memory.size()), layout.bytes());
    ASSERT_LT(memory.rbegin()->first, layout.bytes());
    const int slab = (layout.slabs - 1) * layout.slab_bytes();
    const int first = layout.rows - 8 * layout.lane_groups;
    for (int turn = 0; turn < 32 * layout.lane_groups; ++turn) {
      const int lane = turn % 32;
      const int i = turn / 32;
      const int g = lane / 4;
      const int t = lane % 4;
      const int each = layout.lane_rows;
      const int row = first + (g / each * layout.lane_groups + i) * each + g % each;
      const auto at = [&](Place own, int start, int byte) {
        const Place known{first + 8 * i, slab + start};
        return memory.at(layout.lane_offset(own, known) + layout.known_offset(known) + byte);
      };
      for (int byte = 0; byte < 2 * layout.bits; ++byte) {
        ASSERT_EQ(at(run_source(lane, layout.bits), byte / 16 * 16, byte % 16),
                  Origin(row, slab + 2 * t * layout.bits + byte));
      }
      for (int block = 0; block < kSlabBlocks && layout.bits != 8; ++block) {
        const int start = 4 * layout.bits * block;
        ASSERT_EQ(at(block_source(lane, layout.bits), start, 0),
                  Origin(row, slab + start + t * layout.bits));
      }
      // ldmatrix gives register r of a lane word t of the row at which lane 8r + g points.
      for (int r = 0; r < 4 && layout.bits >= 8; ++r) {
        for (int step = 0; step < layout.slab_bytes() / 32; ++step) {
          if (layout.lane_rows == 2) {
            ASSERT_EQ(at(b_fragment_source(8 * (step % 2 * 2 + r % 2) + g), step / 2 * 64, 4 * t),
                      Origin(row, slab + 32 * step + r % 2 * 16 + 4 * t));
          } else if (i % 2 == 0) {
            ASSERT_EQ(at(a_fragment_source(8 * r + g), 32 * step, 4 * t),
                      Origin(row + r % 2, slab + 32 * step + r / 2 * 16 + 4 * t));
          }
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
  for (const auto& each : every_layout()) {
    const OperandLayout& layout = each.first;
    const Place slab{0, (layout.slabs - 1) * layout.slab_bytes()};
    const int chunks = layout.row_chunks();
    EXPECT_TRUE(is_free_of_conflicts(16, [&](int lane) {
      return layout.offset({lane / chunks, lane % chunks * 16});
    }));
    EXPECT_TRUE(is_free_of_conflicts(std::min(16, 2 * layout.bits), [&](int lane) {
      return layout.lane_offset(run_source(lane, layout.bits), slab);
    }));
    if (layout.bits == 4) continue;
    EXPECT_TRUE(is_free_of_conflicts(
        16, [&](int lane) { return layout.lane_offset(a_fragment_source(lane), slab); }));
    EXPECT_TRUE(is_free_of_conflicts(
        16, [&](int lane) { return layout.lane_offset(b_fragment_source(lane), slab); }));
  }
  for (int index = 0; index < kStreamVariants; ++index) {
    const Variant variant = variant_at(index);
    const int lane_rows = variant.rows / 8;
    EXPECT_TRUE(is_free_of_conflicts(4 * lane_rows, [&](int lane) {
      return 4 * (lane % 4 * 2 * variant.sum_pitch() + lane / 4 * lane_rows);
    })) << index;
  }
}

TEST(PipelinedLayout, TheVariantsThatStreamComeFirstAndALabelNamesOne) {
  std::set<std::tuple<Recipe, int, int>> labels;
  for (int index = 0; index < kVariantCount; ++index) {
    const Variant variant = variant_at(index);
    EXPECT_EQ(variant.streams(), index < kStreamVariants);
    const int tokens = variant.swapped ? variant.rows : variant.tokens;
    const int rows = variant.swapped ? variant.tokens : variant.rows;
    EXPECT_TRUE(labels.emplace(variant.recipe, tokens, rows).second);
  }
}

void expect_shared_out(int tiles, int stages, int blocks) {
  const Shares shares(tiles, stages, blocks);
  const auto shared = static_cast<int>(tiles - shares.whole_waves() * blocks);
  ASSERT_TRUE(shared > 0 && shared < 2 * blocks);
  std::vector<int> done(shared);
  std::vector<std::vector<int>> owners(shared);
  for (int block = 0; block < blocks; ++block) {
    int total = 0;
    for (int index = 0; shares.piece(block, index).exists(); ++index) {
      const Piece piece = shares.piece(block, index);
      std::vector<int>& before = owners.at(piece.tile);
      ASSERT_EQ(piece.first, done[piece.tile]);
      ASSERT_TRUE(piece.end == stages || index == 0) << "sums are handed over first, and once";
      ASSERT_EQ(piece.earlier, static_cast<int>(before.size()));
      ASSERT_TRUE(before.empty() || before.back() == block - 1);
      ASSERT_TRUE(tiles < blocks || piece.earlier <= 1);
      done[piece.tile] = piece.end;
      before.push_back(block);
      total += piece.end - piece.first;
    }
    ASSERT_LE(total, ceil_div(shared * stages, blocks));
  }
  ASSERT_EQ(done, std::vector<int>(shared, stages));
}

TEST(Shares, EveryStageHasOneBlockAndEveryWaitIsForEarlierBlocks) {
  for (const int blocks : {1, 2, 7, 108}) {
    for (const int stages : {1, 2, 5, 56}) {
      for (int tiles = 1; tiles < 4 * blocks; ++tiles) {
        ASSERT_NO_FATAL_FAILURE(expect_shared_out(tiles, stages, blocks))
            << tiles << " tiles of " << stages << " for " << blocks;
      }
    }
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
