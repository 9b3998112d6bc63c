// The ragged loop's one argument.
#pragma once

#include <cuda.h>

#include "core/divisor.hpp"
#include "core/gemm_problem.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90::ragged {

struct Params {
  CUtensorMap w_map;
  CUtensorMap x_maps[kTokenBoxes];
  CUtensorMap x_scale_map;  // Set if `boxed_scales` is.
  CUtensorMap out_map;
  int m;
  int n;
  int k_blocks;
  int cluster_size;  // 2 if neighbours along N share their tokens.
  int clusters;
  Divisor item_cols;
  int band_tiles;  // At most.
  bool boxed_scales;
  bool evict_weights;   // L2 drops them first.
  bool zeroes_rows;     // Those of no group.
  GemmProblem problem;  // With its list.
};

}  // namespace ng::sm90::ragged
