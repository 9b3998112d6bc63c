// The portable GEMM's index arithmetic, against a model of ldmatrix and mma as PTX defines them.
#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "core/output_tile.hpp"
#include "cuda/portable/mma_layout.hpp"

namespace ng::portable {
namespace {

using Pair = std::pair<int, int>;
using Source = Position (*)(int thread, int fragment);

// The row and column of the element that ldmatrix.x4 leaves in a half of a thread's register.
Pair loaded(Source source, int fragment, int thread, int reg, int half) {
  const int lane = thread % 32;
  const Position start = source(thread - lane + reg * 8 + lane / 4, fragment);
  return {start.row, start.col + lane % 4 * 2 + half};
}

TEST(PortableLayout, EachSumMultipliesItsOwnRowAndColumn) {
  std::set<Pair> covered;
  for (int thread = 0; thread < kBlockThreads; ++thread) {
    const int lane = thread % 32;
    for (int sum = 0; sum < kRowFragments * kColFragments * 4; ++sum) {
      const int i = sum / 4 / kColFragments;
      const int j = sum / 4 % kColFragments;
      const Position at = sum_position(thread, i, j, sum % 4);
      ASSERT_TRUE(at.row < kTile && at.col < kTile);
      covered.emplace(at.row, at.col);

      // This sum is D[row, col] of the instruction, which finds A[row, k] and B[col, k] as below.
      const int row = lane / 4 + (sum % 4 < 2 ? 0 : 8);
      const int col = lane % 4 * 2 + sum % 2;
      for (int k = 0; k < kMmaDepth; ++k) {
        const int holder = thread - lane + k % 8 / 2;
        ASSERT_EQ(loaded(x_fragment_source, i, holder + row % 8 * 4, row / 8 + k / 8 * 2, k % 2),
                  Pair(at.row, k));
        ASSERT_EQ(loaded(w_fragment_source, j - j % 2, holder + col * 4, j % 2 * 2 + k / 8, k % 2),
                  Pair(at.col, k));
      }
    }
  }
  EXPECT_EQ(covered.size(), size_t{kTile} * kTile);
}

TEST(PortableLayout, LdmatrixRowsAreAlignedAndShareNoBank) {
  for (const Source source : {x_fragment_source, w_fragment_source}) {
    for (int first = 0; first < kBlockThreads; first += 8) {
      std::set<int> banks;
      for (int thread = first; thread < first + 8; ++thread) {
        const Position at = source(thread, 0);
        const int byte = (at.row * kOperandPitch + at.col) * 2;
        ASSERT_EQ(byte % 16, 0);
        banks.insert(byte % 128);
      }
      EXPECT_EQ(banks.size(), 8U);
    }
  }
}

TEST(PortableLayout, WarpsCoverATileInRunsOfAdjacentElements) {
  for (const Matrix matrix :
       {Matrix{.row_stride = 1000, .col_stride = 1}, Matrix{.row_stride = 1, .col_stride = 1000}}) {
    for (const int cols : {kTile, kTileDepth}) {
      std::set<Pair> covered;
      for (int index = 0; index < kTile * cols; ++index) {
        const Position at = coalesced_position(matrix, cols, index);
        const Position first = coalesced_position(matrix, cols, index - index % 32);
        ASSERT_TRUE(at.row < kTile && at.col < cols);
        ASSERT_EQ(matrix.offset(0, at.row - first.row, at.col - first.col), index % 32);
        covered.emplace(at.row, at.col);
      }
      EXPECT_EQ(static_cast<int>(covered.size()), kTile * cols);
    }
  }
}

TEST(PortableLayout, TileCoordinatesDoNotWrap) {
  const DenseTiles<kTile, kTile> tiles{kMaxExtent - 1, kMaxExtent - 2};
  const OutputTile last = tiles[tiles.count() - 1];
  EXPECT_EQ(last.row + last.rows, tiles.m);
  EXPECT_EQ(last.col + last.cols, tiles.n);
  EXPECT_EQ(Pair(last.rows, last.cols), Pair(kTile - 1, kTile - 2));
}

}  // namespace
}  // namespace ng::portable
