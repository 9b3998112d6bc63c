// The one argument of both loops.
#pragma once

#include <cuda.h>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"
#include "cuda/sm90/schedule.hpp"

namespace ng::sm90 {

struct Params {
  CUtensorMap w_map;
  CUtensorMap x_map;
  CUtensorMap out_map;  // Set if `staged_output` is.
  Schedule schedule;
  SharedLayout layout;
  int x_box_rows;
  int early_stages;    // Of weights, loaded before the earlier grid ends.
  bool evict_weights;  // They are read only once.
  bool staged_output;  // Tile: 16-bit rows of whole 16-byte vectors, and no addend.
  bool paired_output;  // Neighbouring columns can be stored together.
  GemmProblem problem;
};

// `variant` indexes kVariants.
Status launch_stream(size_t variant, const Params& params, const Launch& launch);
Status launch_tile(size_t variant, const Params& params, const Launch& launch);

}  // namespace ng::sm90
