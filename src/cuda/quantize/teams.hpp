// How the quantisers' threads divide a problem.
//
// A team is a power of two of neighbouring threads, and takes one tile at a time. It is part of a
// warp, a warp, or a whole CTA. Its members take turns at the tile's chunks, of eight elements of a
// row each, so that one load instruction of the team covers contiguous memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/quant_problem.hpp"

namespace ng::portable {

inline constexpr int kChunk = 8;
inline constexpr int kMaxTeam = 512;

// What one thread has of a tile: `chunks` chunks, of which the first starts at these coordinates.
struct Share {
  int64_t group = 0;
  int64_t row = 0;
  int64_t col = 0;
  int chunks = 0;
  int cols_left = 0;   // From `col` to the tile's edge.
  bool leads = false;  // True for one member of each team that has a tile.
};

struct Teams {
  QuantTiles tiles;
  int size_shift = 0;   // log2 of the members.
  int width_shift = 0;  // log2 of those that are side by side in a row.

  NG_HOST_DEVICE int size() const { return 1 << size_shift; }

  // From one of a member's chunks to its next: along a tile of one row, and down any other.
  NG_HOST_DEVICE int row_step() const { return tiles.rows == 1 ? 0 : size() >> width_shift; }
  NG_HOST_DEVICE int col_step() const { return tiles.rows == 1 ? size() * kChunk : 0; }

  // The most chunks that a member has.
  NG_HOST_DEVICE int chunks_each() const {
    return (tiles.rows * ceil_div(tiles.cols, kChunk) + size() - 1) >> size_shift;
  }

  // `thread` counts from the first member of the team that has tile `first_tile`.
  NG_HOST_DEVICE Share share(const QuantProblem& problem, int64_t first_tile, int thread) const {
    const int64_t index = first_tile + (thread >> size_shift);
    if (index >= tiles.count) return {};
    const QuantTile tile = tiles.at(problem, index);
    const int member = thread & (size() - 1);
    const int row = member >> width_shift;
    const int col = (member - (row << width_shift)) * kChunk;
    const int rows_left = tile.rows - row;
    const int cols_left = tile.cols - col;
    int chunks = 0;
    if (rows_left > 0 && cols_left > 0) {
      chunks = 1 + (tiles.rows == 1 ? (cols_left - 1) / kChunk >> size_shift
                                    : (rows_left - 1) >> (size_shift - width_shift));
    }
    return {tile.group, tile.row + row, tile.col + col, chunks, cols_left, member == 0};
  }
};

// The smallest teams, up to `kMaxTeam`, whose members have at most `chunks` chunks each. A tile of
// several rows must have at least `chunks` of them, and a power of two of chunks in each.
inline Teams form_teams(const QuantTiles& tiles, int chunks) {
  const auto ceil_log2 = [](int count) {
    return static_cast<int>(std::bit_width(static_cast<unsigned>(std::max(count, 1) - 1)));
  };
  const int row_chunks = ceil_div(tiles.cols, kChunk);
  const int size_shift = ceil_log2(std::min(ceil_div(tiles.rows * row_chunks, chunks), kMaxTeam));
  return {tiles, size_shift, tiles.rows == 1 ? size_shift : ceil_log2(row_chunks)};
}

}  // namespace ng::portable
