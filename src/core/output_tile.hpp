// The unit of work of the CPU and portable GEMM kernels.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng {

// Rows [row, row + rows) and columns [col, col + cols) of one group's output, all of which exist.
struct OutputTile {
  int64_t group = 0;
  int64_t row = 0;
  int64_t col = 0;
  int rows = 0;
  int cols = 0;
};

// The length of the piece of [0, total) that starts at `start` and is at most `limit` long.
NG_HOST_DEVICE constexpr int piece_length(int64_t total, int64_t start, int limit) {
  return total - start < limit ? static_cast<int>(total - start) : limit;
}

// Cuts a dense product's output into tiles. Neighbours in this order share their weights.
template <int kRows, int kCols>
struct DenseTiles {
  int64_t m = 0;
  int64_t n = 0;

  NG_HOST_DEVICE constexpr int64_t count() const { return ceil_div(m, kRows) * ceil_div(n, kCols); }

  NG_HOST_DEVICE constexpr OutputTile operator[](int64_t index) const {
    const int64_t row = index % ceil_div(m, kRows) * kRows;
    const int64_t col = index / ceil_div(m, kRows) * kCols;
    return {0, row, col, piece_length(m, row, kRows), piece_length(n, col, kCols)};
  }
};

}  // namespace ng
