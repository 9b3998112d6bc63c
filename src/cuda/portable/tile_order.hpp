// The order in which the portable GEMMs walk the output, dense or grouped.
#pragma once

#include <cstdint>

#include "core/grouping.hpp"
#include "core/kernel.hpp"
#include "core/output_tile.hpp"

namespace ng::portable {

// For cost models and for the size of the grid: only the device knows a grouped product's count.
constexpr int64_t expected_token_tiles(const GemmProblem& problem, int tokens) {
  return expected_groups(problem) * ceil_div(expected_rows(problem), tokens);
}

// A grouped product may have more tiles than expected, so its grid fills the GPU at least once.
inline int64_t blocks_wanted(const GemmProblem& problem, int tokens, int rows, int64_t resident) {
  const int64_t columns = ceil_div(problem.n, rows);
  const int64_t expected = expected_token_tiles(problem, tokens) * columns;
  const int64_t most = max_token_tiles(problem, tokens) * columns;
  return expected >= resident ? expected : most < resident ? most : resident;
}

// Tiles of `tokens` rows of x by `rows` rows of w. Neighbours share their weights, and a band of
// token tiles meets all of the weights before the next starts, so that both operands stay in L2.
template <int kTokens, int kRows>
class TileOrder {
 public:
  static constexpr int kBand = 16;

  // It reads the list, so on a GPU it comes after the wait for the earlier grid.
  NG_HOST_DEVICE TileOrder(const GemmProblem& problem, const TokenTileList& list)
      : problem_(problem),
        list_(list),
        token_tiles_(list.size != nullptr ? *list.size
                                          : static_cast<int>(ceil_div(problem.m, kTokens))) {}

  NG_HOST_DEVICE int64_t count() const { return token_tiles_ * ceil_div(problem_.n, kRows); }

  NG_HOST_DEVICE OutputTile operator[](int64_t index) const {
    // An output with 2^36 tiles fits in no memory, so the divisions need only 32 bits.
    const auto columns = static_cast<uint32_t>(ceil_div(problem_.n, kRows));
    const auto band = static_cast<int>(static_cast<uint32_t>(index / kBand) / columns);
    const auto within = static_cast<uint32_t>(index - int64_t{band} * kBand * columns);
    const int height = piece_length(token_tiles_, int64_t{band} * kBand, kBand);
    const TokenTile tokens = token_tile(band * kBand + static_cast<int>(within % height));
    const int64_t col = int64_t{within / height} * kRows;
    return {tokens.group, tokens.row, col, tokens.count, piece_length(problem_.n, col, kRows)};
  }

 private:
  static_assert(kRows >= kBand, "a place in a band has 32 bits");

  NG_HOST_DEVICE TokenTile token_tile(int index) const {
    if (list_.size != nullptr) return list_.tiles[index];
    return {0, index * kTokens, piece_length(problem_.m, int64_t{index} * kTokens, kTokens)};
  }

  const GemmProblem& problem_;
  const TokenTileList& list_;
  int token_tiles_;
};

}  // namespace ng::portable
