// Which thread of the portable GEMM handles which element of a tile.
#pragma once

#include "core/arithmetic.hpp"
#include "core/gemm_problem.hpp"

namespace ng::portable {

// A block computes a square tile of the output from kTileDepth of K at a time. Each of its four
// warps has a quadrant, as kRowFragments by kColFragments products of the mma instruction's shape.
inline constexpr int kTile = 64;
inline constexpr int kTileDepth = kScaleBlock;
inline constexpr int kBlockThreads = 128;
inline constexpr int kQuadrant = kTile / 2;
inline constexpr int kMmaRows = 16;
inline constexpr int kMmaCols = 8;
inline constexpr int kMmaDepth = 16;
inline constexpr int kRowFragments = kQuadrant / kMmaRows;
inline constexpr int kColFragments = kQuadrant / kMmaCols;

// In 16-bit elements. The padding puts the eight rows that ldmatrix reads in different banks.
inline constexpr int kOperandPitch = kTileDepth + 8;

struct Position {
  int row;
  int col;
};

// Element `index` of a kTile by `cols` tile, in an order that follows the matrix's shorter stride,
// so that neighbouring threads touch neighbouring memory.
NG_HOST_DEVICE constexpr Position coalesced_position(const Matrix& matrix, int cols, int index) {
  return matrix.row_stride < matrix.col_stride ? Position{index % kTile, index / kTile}
                                               : Position{index / cols, index % cols};
}

NG_HOST_DEVICE constexpr Position quadrant_origin(int thread) {
  return {thread / 64 * kQuadrant, thread / 32 % 2 * kQuadrant};
}

// Where the thread points ldmatrix.x4 in the tile of x, for the A operand of row fragment `i` at
// the tile's first kMmaDepth of K.
NG_HOST_DEVICE constexpr Position x_fragment_source(int thread, int i) {
  const int lane = thread % 32;
  return {quadrant_origin(thread).row + i * kMmaRows + lane % 16, lane / 16 * 8};
}

// Likewise in the tile of w, for the B operands of column fragments `j` and `j + 1`.
NG_HOST_DEVICE constexpr Position w_fragment_source(int thread, int j) {
  const int lane = thread % 32;
  return {quadrant_origin(thread).col + (j + lane / 16) * kMmaCols + lane % 8, lane / 8 % 2 * 8};
}

// The place in the output tile of the thread's sum `index` (0 to 3) of fragment (i, j).
NG_HOST_DEVICE constexpr Position sum_position(int thread, int i, int j, int index) {
  const int lane = thread % 32;
  const Position origin = quadrant_origin(thread);
  return {origin.row + i * kMmaRows + index / 2 * 8 + lane / 4,
          origin.col + j * kMmaCols + lane % 4 * 2 + index % 2};
}

}  // namespace ng::portable
