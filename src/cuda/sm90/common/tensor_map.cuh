// Tensor maps, encoded without linking the driver.
#pragma once

#include <cuda.h>

#include "core/matrix.hpp"
#include "core/status.hpp"

namespace ng::sm90 {

struct Extents {
  int64_t groups;
  int64_t rows;
  int64_t cols;
};

// A box that is 128 bytes wide is swizzled in shared memory, and any other is not. With
// `reads_ahead`, a miss in L2 brings 256 bytes. That is up to 8% slower with few tokens on an H200.
Status encode_tensor_map(const Matrix& matrix, const Extents& extents, int box_rows, int box_cols,
                         CUtensorMap& map, bool reads_ahead = false);

}  // namespace ng::sm90
