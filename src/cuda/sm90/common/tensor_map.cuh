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

struct MapOptions {
  // 128, 64 or 0. A box of just so many bytes' width is swizzled in shared memory, and no other.
  int swizzle = 128;
  // A miss in L2 brings 256 bytes. That is up to 8% slower with few tokens on an H200.
  bool reads_ahead = false;
};

Status encode_tensor_map(const Matrix& matrix, const Extents& extents, int box_rows, int box_cols,
                         CUtensorMap& map, MapOptions options = {});

}  // namespace ng::sm90
