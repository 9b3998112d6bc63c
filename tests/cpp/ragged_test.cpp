// The ragged loop's index arithmetic, run as host code.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "cuda/sm90/ragged/order.hpp"

namespace ng::sm90::ragged {
namespace {

struct Placed {
  int first;
  int slabs;
  int tile;

  int end() const { return first + slabs + kWeightUnits; }
  bool meets(const Placed& other) const { return first < other.end() && other.first < end(); }
};

// The stages of five tiles, whose heights are the digits of `heights` in base 4.
std::vector<Placed> stages_of(int heights, int k_blocks) {
  std::vector<Placed> stages;
  RingWalk walk(k_blocks);
  for (int tile = 0; tile < 5; ++tile, heights /= kMaxSlabs) {
    const int slabs = heights % kMaxSlabs + 1;
    walk.start_tile(slabs);
    for (int block = 1; block <= k_blocks; ++block) {
      stages.push_back({walk.take(slabs + kWeightUnits), slabs, tile});
      if (block == kSlotStages) walk.end_slot(slabs);
    }
  }
  return stages;
}

// Calls `check(stages, newest, oldest)` with the most stages that can be in flight as each loads.
template <class Check>
void for_each_load(Check check) {
  for (const int k_blocks : {1, 2, 3, 7, 8, 9, 18}) {
    for (int heights = 0; heights < 1024; ++heights) {
      const std::vector<Placed> stages = stages_of(heights, k_blocks);
      for (size_t newest = 0, oldest = 0; newest < stages.size(); ++newest) {
        for (size_t i = oldest; i < newest; ++i) {
          if (stages[i].meets(stages[newest])) oldest = i + 1;
        }
        check(stages, newest, oldest);
      }
    }
  }
}

TEST(RaggedRing, HoldsThreeToSixStagesAndNoTokensWhereItLends) {
  std::map<int, size_t> depths;
  for_each_load([&](const std::vector<Placed>& stages, size_t newest, size_t oldest) {
    const Placed& stage = stages[newest];
    ASSERT_LE(stage.end(), kRingUnits);
    ASSERT_LE(stage.first + stage.slabs, kNarrowUnits);
    ASSERT_LT(newest - oldest, 6U);
    if (stages[oldest].tile == stage.tile) {
      depths[stage.slabs] = std::max(depths[stage.slabs], newest - oldest + 1);
    }
  });
  EXPECT_EQ(depths, (std::map<int, size_t>{{1, 6}, {2, 5}, {3, 4}, {4, 3}}));
}

TEST(RaggedRing, LeavesItsEndToATallTilesOutput) {
  for_each_load([](const std::vector<Placed>& stages, size_t newest, size_t oldest) {
    const bool is_last =
        newest + 1 == stages.size() || stages[newest + 1].tile > stages[newest].tile;
    if (stages[newest].slabs < kMaxSlabs || !is_last) return;
    for (size_t i = oldest; i < std::min(stages.size(), newest + 1 + kSlotStages); ++i) {
      ASSERT_LE(stages[i].end(), kNarrowUnits);
    }
  });
}

TEST(RaggedLayout, GivesEachBufferUnitsOfItsOwn) {
  std::set<int> units;
  for (int i = 0; i < 8; ++i) units.insert(output_unit(i / 4 == 1, i / 2 % 2, i % 2));
  EXPECT_EQ(units.size(), 8U);
  EXPECT_EQ(*units.begin(), kNarrowUnits);
  EXPECT_EQ(*units.rbegin(), kUnits - 1);
  for (const int warpgroup : {0, 1}) EXPECT_GE(output_unit(true, warpgroup, 0), kRingUnits);
  EXPECT_LE(kSharedBytes, 227 * 1024);
}

TEST(RaggedLayout, HasABoxThatHoldsATileAndFitsItsSlabs) {
  for (int tokens = 1; tokens <= kVariant.tokens; ++tokens) {
    ASSERT_LT(box_of(tokens), kTokenBoxes);
    EXPECT_GE(box_rows(box_of(tokens), 1000), tokens);
    EXPECT_LE(box_rows(box_of(tokens), 1000), round_up(tokens, kSlab));
    EXPECT_EQ(box_rows(box_of(tokens), tokens), tokens);
  }
}

TEST(RaggedOrder, CutsAGroupIntoBandsThatAllItsTilesAgreeOn) {
  for (const int max_height : {1, 3, 8, 100}) {
    for (int begin = 0; begin < kWindow; ++begin) {
      for (int end = begin + 1; end <= kWindow; ++end) {
        for (int index = begin; index < end;) {
          const Band band = band_of(index, begin, end, max_height);
          ASSERT_EQ(band.first, index);
          ASSERT_TRUE(band.height >= 1 && band.height <= std::min(max_height, end - index));
          for (; index < band.first + band.height; ++index) {
            ASSERT_EQ(band_of(index, begin, end, max_height).first, band.first);
            ASSERT_EQ(band_of(index, begin, end, max_height).height, band.height);
          }
        }
      }
    }
  }
}

TEST(RaggedOrder, TicketsCoverEachItemsRowsOnce) {
  for (const int items : {0, 1, 32, 33, 34, 300}) {
    for (const auto& [halved, run] : {std::pair{0, 1}, {33, 1}, {0, 8}, {1, 4}, {33, 2}, {33, 4}}) {
      const Tickets tickets(items, halved, run);
      if (run == 1) {
        EXPECT_EQ(tickets.count(), items + std::min(items, halved));
      } else if (items == 300) {
        EXPECT_EQ(tickets.items(0), run);
      }
      const auto tile_of = [](int item) { return TokenTile{item, 5, 1 + item * 37 % 256}; };
      std::vector<int> done(items);
      for (int ticket = 0; ticket < tickets.count(); ++ticket) {
        for (int i = 0; i < tickets.items(ticket); ++i) {
          const int item = tickets.item(ticket) + i;
          const TokenTile share = tickets.share(ticket, tile_of(item));
          EXPECT_EQ(share.group, item);
          EXPECT_EQ(share.row, 5 + done.at(item));
          done.at(item) += share.count;
        }
      }
      for (int item = 0; item < items; ++item) EXPECT_EQ(done[item], tile_of(item).count);
    }
  }
}

}  // namespace
}  // namespace ng::sm90::ragged
