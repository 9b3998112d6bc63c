// The one description of a conversion to or from scaled FP8, and how it is cut into tiles.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "narrowgemm/quantize.h"

namespace ng {

inline constexpr const char* kQuantizeFp8 = "quantize_fp8";
inline constexpr const char* kDequantizeFp8 = "dequantize_fp8";

// values[groups, rows, cols] is about codes * scale. Arguments are already checked. An extent is 0
// only where a scale must be written nonetheless: per row or per tensor.
struct QuantProblem {
  int64_t groups = 1;
  int64_t rows = 1;
  int64_t cols = 0;  // Per tensor, a dense tensor is one row, which may be longer than 2^31.
  Matrix values;
  Matrix codes;
  Matrix scale;  // Its stride is 0 along a dimension that one scale spans.
  ng_granularity granularity = NG_PER_BLOCK;
  int block_shift = 0;  // log2 of the block size, per block or group.
  ng_scale_rule rule = NG_SCALE_AMAX;
  bool pow2_scales = false;

  NG_HOST_DEVICE float* scale_of(int64_t group, int64_t row, int64_t col) const {
    return scale.at<float>(group, granularity == NG_PER_BLOCK ? row >> block_shift : row,
                           col >> block_shift);
  }
};

// A rectangle inside one group's matrix.
struct QuantTile {
  int64_t group = 0;
  int64_t row = 0;
  int64_t col = 0;
  int rows = 0;
  int cols = 0;
};

// Equal tiles that cover a problem in row-major order. Those at its edges are cut short.
struct QuantTiles {
  int rows = 1;
  int cols = 1;
  int64_t down = 0;
  int64_t across = 0;
  int64_t count = 0;

  NG_HOST_DEVICE QuantTile at(const QuantProblem& problem, int64_t index) const {
    const int64_t band = index / across;
    const int64_t group = problem.groups == 1 ? 0 : band / down;
    const int64_t row = (band - group * down) * rows;
    const int64_t col = (index - band * across) * cols;
    return {group, row, col,
            static_cast<int>(problem.rows - row < rows ? problem.rows - row : rows),
            static_cast<int>(problem.cols - col < cols ? problem.cols - col : cols)};
  }
};

// Pieces of rows, for work in which no tile needs a scale of its own.
inline QuantTiles row_pieces(const QuantProblem& problem, int cols) {
  const int64_t across = ceil_div(problem.cols, cols);
  return {1, cols, problem.rows, across, problem.groups * problem.rows * across};
}

// One tile for each scale of a problem that is not per tensor.
inline QuantTiles scale_tiles(const QuantProblem& problem) {
  if (problem.granularity == NG_PER_ROW) {
    return {1, static_cast<int>(problem.cols), problem.rows, 1, problem.groups * problem.rows};
  }
  const int size = 1 << problem.block_shift;
  if (problem.granularity == NG_PER_GROUP) return row_pieces(problem, size);
  const int64_t down = ceil_div(problem.rows, size);
  const int64_t across = ceil_div(problem.cols, size);
  return {size, size, down, across, problem.groups * down * across};
}

}  // namespace ng
