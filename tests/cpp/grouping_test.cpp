#include "core/grouping.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "cpu/token_tiles.hpp"

namespace ng {
namespace {

std::vector<int> heights_of(int rows, int height) {
  std::vector<TokenTile> tiles(ceil_div(rows, height));
  EXPECT_EQ(cut_into_tiles({0, 0, rows}, height, tiles.data()), std::ssize(tiles));
  std::vector<int> counts(tiles.size());
  std::ranges::transform(tiles, counts.begin(), &TokenTile::count);
  return counts;
}

TEST(Grouping, TallTilesShareTheirSlabsEvenly) {
  EXPECT_EQ(heights_of(300, 256), (std::vector{192, 108}));
  EXPECT_EQ(heights_of(200, 192), (std::vector{128, 72}));
  EXPECT_EQ(heights_of(513, 256), (std::vector{192, 192, 129}));
  EXPECT_EQ(heights_of(300, 128), (std::vector{128, 128, 44}));
  EXPECT_EQ(heights_of(0, 128), std::vector<int>{});
}

void expect_sound(const GemmProblem& problem, int height) {
  const std::vector<TokenTile> tiles = cpu::prepare_token_tiles(problem, height);
  EXPECT_LE(std::ssize(tiles), max_token_tiles(problem, height));
  const bool stacked = problem.grouping.layout == GroupLayout::kMasked;
  int64_t end = 0;
  for (const auto& [group, row, count] : tiles) {
    ASSERT_TRUE(group >= 0 && group < problem.grouping.groups);
    ASSERT_TRUE(count >= 1 && count <= height && row >= 0 && row + count <= problem.m);
    const int64_t start = row + (stacked ? group * problem.m : 0);
    ASSERT_GE(start, end);
    end = start + count;
  }
}

TEST(Grouping, AnyIndexGivesSeparateTilesWithinTheBound) {
  std::mt19937 random(1);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const GroupLayout layout =
        std::array{GroupLayout::kMasked, GroupLayout::kEnds, GroupLayout::kRowIndices}[trial % 3];
    const bool by_row = layout == GroupLayout::kRowIndices;
    const int m = draw(1, 700);
    const int groups = draw(1, 40);
    std::vector<int32_t> index(by_row ? m : groups);
    std::ranges::generate(index, [&] { return draw(-9, (by_row ? groups : m) + 9); });
    if (draw(0, 1) == 0) std::ranges::sort(index);
    std::vector<float> out(m);

    GemmProblem problem;
    problem.m = m;
    problem.n = 1;
    problem.epilogue.out = {out.data(), NG_FLOAT32, 0, 1, 1};
    problem.grouping = {layout, groups, {index.data(), NG_INT32, 0, 0, 1}};
    if (layout == GroupLayout::kEnds && draw(0, 1) == 0) {
      problem.grouping.alignment = draw(2, 128);
      problem.grouping.zero_gaps = true;
    }
    expect_sound(problem, 8 * draw(1, 32));
  }
}

}  // namespace
}  // namespace ng
