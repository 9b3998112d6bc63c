// The Hopper loops' index arithmetic, run as host code.
#include <gtest/gtest.h>

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/schedule.hpp"

namespace ng::sm90 {
namespace {

DeviceInfo h100() {
  DeviceInfo device{};
  device.size = sizeof(device);
  EXPECT_EQ(ng_describe_model("h100", &device), NG_OK);
  return device;
}

GemmProblem problem_of(int64_t m, int64_t n, int64_t k, const Variant& variant) {
  GemmProblem problem;
  problem.m = m;
  problem.n = n;
  problem.k = k;
  problem.w.codes.dtype = variant.recipe().w.dtype();
  problem.w.format = variant.recipe().w;
  return problem;
}

// Calls `check` on every launch that the planner could make of a few ragged problems.
template <class Check>
void for_each_launch(Check check) {
  const DeviceInfo device = h100();
  for (const Variant& variant : kVariants) {
    for (const auto& [m, n, k] :
         {std::array{1, 70, 16}, std::array{130, 1000, 1200}, std::array{2500, 700, 4100}}) {
      for (const int sms : {0, 7}) {
        const Target target{&device, {.num_sms = sms}};
        const GemmProblem problem = problem_of(m, n, k, variant);
        const std::vector<Tuning> tunings = tunings_for(problem, variant, target);
        ASSERT_FALSE(tunings.empty());
        for (const Tuning& tuning : tunings) {
          check(problem, variant, target,
                make_schedule(problem, variant, tuning, cluster_capacity(variant, tuning, target)));
        }
      }
    }
  }
}

int grid_size(const Schedule& schedule) {
  return schedule.clusters.value() * schedule.cluster_size.value();
}

std::vector<Tile> tiles_of(const Schedule& schedule, const Place& place) {
  std::vector<Tile> tiles;
  Tile tile{};
  for (TileWalk walk(schedule, place); walk.next(tile);) tiles.push_back(tile);
  return tiles;
}

TEST(Divisor, AgreesWithDivision) {
  for (const int value :
       {1, 2, 3, 5, 7, 8, 66, 131, 132, 4097, 1 << 29, (1 << 29) + 1, INT32_MAX}) {
    const Divisor divisor(value);
    for (const int dividend :
         {0, 1, value - 1, value, 1000003, INT32_MAX / value * value - 1, INT32_MAX}) {
      EXPECT_EQ(dividend / divisor, dividend / value) << dividend << " / " << value;
      EXPECT_EQ(dividend % divisor, dividend % value) << dividend << " % " << value;
    }
  }
}

TEST(Sm90Layout, SwizzleIsTheHardwaresXorOfAddressBits) {
  for (uint32_t offset = 0; offset < 64 * 128; ++offset) {
    ASSERT_EQ(swizzled_offset(offset / 128, offset % 128), offset ^ ((offset >> 3) & 0x70));
  }
}

TEST(Sm90Layout, DescriptorIgnoresTheBlocksRankInTheAddress) {
  EXPECT_EQ(matrix_descriptor(descriptor_address(0x3000400)), 0x4000004000000040U);
}

TEST(Sm90Layout, TileFragmentIsTheAccumulatorLayout) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 128; ++i) {
      ASSERT_EQ(TileFragment::first_token(lane) + TileFragment::token(i),
                lane / 4 + 8 * ((i >> 1) & 1));
      ASSERT_EQ(TileFragment::first_col(lane) + TileFragment::col(i),
                8 * (i >> 2) + 2 * (lane % 4) + (i & 1));
    }
  }
}

TEST(Sm90Layout, StreamFragmentCoversAWarpsSumsOnce) {
  std::set<std::pair<int, int>> seen;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 16; ++i) {
      seen.emplace(StreamFragment::first_token(lane) + StreamFragment::token(i),
                   StreamFragment::first_col(lane) + StreamFragment::col(i));
    }
  }
  EXPECT_EQ(seen.size(), 32U * 16U);
  EXPECT_EQ(*seen.begin(), std::pair(0, 0));
  EXPECT_EQ(*seen.rbegin(), std::pair(31, 15));
}

TEST(Sm90Schedule, LaunchesFitTheCardAndTheSmLimit) {
  for_each_launch([](const GemmProblem&, const Variant& variant, const Target& target,
                     const Schedule& schedule) {
    const SharedLayout layout = shared_layout(variant, schedule.tuning);
    ASSERT_LE(layout.total, target.device->shared_bytes_per_block);
    ASSERT_EQ(ring_offset(variant) % 1024 + layout.stage_bytes % 1024, 0);
    ASSERT_LE(layout.stages, max_stages(variant));
    ASSERT_GE(layout.stages, 2);
    ASSERT_LE(grid_size(schedule), target.limits_sms() ? target.sms() : 2 * target.sms());
  });
}

TEST(Sm90Schedule, EveryTokenMeetsEveryWeightOnce) {
  for_each_launch(
      [](const GemmProblem& problem, const Variant&, const Target&, const Schedule& schedule) {
        const int rows = schedule.tuning.rows;
        // For each column of tiles, the steps in how many K blocks a token has met.
        std::map<int, std::map<int, int>> steps;
        for (int block = 0; block < grid_size(schedule); ++block) {
          const Place place = place_of(schedule, block);
          ASSERT_LT(place.k_begin, place.k_end);
          for (const Tile& tile : tiles_of(schedule, place)) {
            if (tile.col >= problem.n || tile.tokens.count == 0) continue;
            ASSERT_EQ(tile.col % rows, 0);
            steps[tile.col][tile.tokens.row] += place.k_end - place.k_begin;
            steps[tile.col][tile.tokens.row + tile.tokens.count] -= place.k_end - place.k_begin;
          }
        }
        ASSERT_EQ(static_cast<int64_t>(steps.size()), ceil_div(problem.n, rows));
        const std::map<int, int> expected{{0, schedule.k_blocks}, {schedule.m, -schedule.k_blocks}};
        for (auto& [col, column] : steps) {
          std::erase_if(column, [](const auto& step) { return step.second == 0; });
          ASSERT_EQ(column, expected) << "column " << col;
        }
      });
}

TEST(Sm90Schedule, BlocksThatShareLoadsWalkInStep) {
  for_each_launch([](const GemmProblem&, const Variant&, const Target&, const Schedule& schedule) {
    for (int block = 0; block < grid_size(schedule); ++block) {
      const Place place = place_of(schedule, block);
      const int first = block - place.rank;
      const Place same_tokens = place_of(schedule, first + place.rank_m);
      const Place same_weights =
          place_of(schedule, first + place.rank_n * schedule.tuning.cluster_m);
      const std::vector<Tile> tiles = tiles_of(schedule, place);
      const std::vector<Tile> token_peers = tiles_of(schedule, same_tokens);
      const std::vector<Tile> weight_peers = tiles_of(schedule, same_weights);
      ASSERT_EQ(tiles.size(), token_peers.size());
      ASSERT_EQ(tiles.size(), weight_peers.size());
      for (size_t i = 0; i < tiles.size(); ++i) {
        ASSERT_EQ(tiles[i].tokens.row, token_peers[i].tokens.row);
        ASSERT_EQ(tiles[i].tokens.count, token_peers[i].tokens.count);
        ASSERT_EQ(tiles[i].col, weight_peers[i].col);
      }
    }
  });
}

TEST(Sm90Schedule, EveryDenseTileHasABoxOfItsOwnHeight) {
  for_each_launch(
      [](const GemmProblem& problem, const Variant&, const Target&, const Schedule& schedule) {
        const BoxHeights heights = token_box_heights(problem, schedule);
        for (int block = 0; block < grid_size(schedule); ++block) {
          for (const Tile& tile : tiles_of(schedule, place_of(schedule, block))) {
            if (tile.tokens.count == 0) continue;
            ASSERT_EQ(heights.at(box_for(heights, tile.tokens.count)), tile.tokens.count);
          }
        }
      });
}

TEST(Sm90Schedule, ABlockLoadsForThoseThatShareItsTile) {
  for_each_launch([](const GemmProblem&, const Variant&, const Target&, const Schedule& schedule) {
    if (schedule.tuning.split > 1) return;
    for (int pair = 0; pair < schedule.sharers * schedule.sharers; ++pair) {
      const Place own = place_of(schedule, pair / schedule.sharers);
      const Place other = place_of(schedule, pair % schedule.sharers);
      ASSERT_EQ((own.w_ranks >> other.rank & 1) != 0, own.rank_n == other.rank_n);
      ASSERT_EQ((own.x_ranks >> other.rank & 1) != 0, own.rank_m == other.rank_m);
    }
  });
}

TEST(Sm90Layout, AStepAlongARowFindsTheSamePlace) {
  for (const int box_cols : {64, 112}) {
    for (int i = 0; i < kSlab * 2; ++i) {
      for (int col = 0; col < 112; col += 16) {
        ASSERT_EQ(along_row(box_cols, buffer_offset(box_cols, i / 2, i % 2 * 8), col),
                  buffer_offset(box_cols, i / 2, i % 2 * 8 + col));
      }
    }
  }
}

TEST(Sm90Schedule, PartialSumsHaveSlotsOfTheirOwn) {
  for_each_launch(
      [](const GemmProblem&, const Variant& variant, const Target&, const Schedule& schedule) {
        const int split = schedule.tuning.split;
        if (split == 1) return;
        const SharedLayout layout = shared_layout(variant, schedule.tuning);
        const int bytes = variant.warp_sum_bytes();
        if (variant.sends_in_bulk()) {
          ASSERT_LE(layout.output + schedule.tile_warps * bytes, layout.total);
        }
        std::set<std::pair<int, int>> slots;
        for (int i = 0; i < schedule.tile_warps * split; ++i) {
          const int owner = owner_of(schedule, i / split);
          const int slot = inbox_slot(i / split, owner, i % split);
          ASSERT_TRUE(slots.emplace(owner, slot).second);
          ASSERT_LE(ring_offset(variant) + (slot + 1) * bytes, layout.output);
        }
      });
}

}  // namespace
}  // namespace ng::sm90
