// The one argument of both loops.
#pragma once

#include <cuda.h>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"
#include "cuda/sm90/common/schedule.hpp"

namespace ng::sm90 {

struct Params {
  CUtensorMap w_map;
  CUtensorMap x_maps[kTokenBoxes];  // One for each of `x_box_rows`.
  CUtensorMap out_map;              // Set if `stores_by_tma` is.
  Schedule schedule;
  SharedLayout layout;
  BoxHeights x_box_rows;
  int early_stages;  // Of weights, loaded before the earlier grid ends.
  bool w_layers;     // Whether each group has a layer of its own in the map.
  bool x_layers;
  bool evict_weights;  // L2 drops them first.
  bool staged_output;  // 16-bit rows of whole 16-byte vectors, and no addend.
  bool plain_output;   // That, and no bias or alpha.
  bool stores_by_tma;  // Tile: a staged output, and blocks with several tiles.
  bool zeroes_rows;    // Tile: the storing warp fills those of no group, beside the product.
  bool paired_output;  // Neighbouring columns can be stored together.
  GemmProblem problem;
};

// `variant` indexes kVariants.
Status launch_stream(size_t variant, const Params& params, const Launch& launch);
Status launch_tile(size_t variant, const Params& params, const Launch& launch);

}  // namespace ng::sm90
