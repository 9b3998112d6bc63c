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

// A box that is 128 bytes wide is swizzled in shared memory, and any other is not.
Status encode_tensor_map(const Matrix& matrix, const Extents& extents, int box_rows, int box_cols,
                         CUtensorMap& map);

}  // namespace ng::sm90
