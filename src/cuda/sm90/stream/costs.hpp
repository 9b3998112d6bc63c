// The stream loop's costs in µs. An output is one element of a tile.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct StreamCosts {
  double launch = 1.63;
  double crowded_launch = 0.375;  // More, if the next launch's blocks cannot start beside these.
  double split = 0.293;
  double split_per_block = 0.0196;
  double split_per_output = 2.31e-5;     // Of a tile, which each block writes out.
  double split_per_received = 0.000141;  // Of those that the busiest block receives.

  double chain = 0.0245;  // One stage of a warpgroup, apart from:
  double per_warpgroup = 0.0495;
  double per_token = 0.00157;
  double unscaled = 0.548;       // The share of those two that is left without block scales.
  double sm_per_byte = 6.94e-6;  // Into one SM.
  double latency = 0.364;        // Of memory, over which the ring must keep the SM supplied.
  double stage_blend = 10.4;

  double epilogue = 0.618;  // Of each tile, apart from:
  double epilogue_per_output = 2.85e-5;
  double shared_epilogue = 0.0813;   // The share of another block's that delays this one.
  double tail_per_output = 5.13e-5;  // The last tile's, which nothing hides.

  double l2_per_byte = 1.16e-7;  // Of weights. Neighbours' requests for tokens are merged.
  double memory_efficiency = 0.926;
  double idle_cost = 0.227;     // Of the share of the SMs' time that the last wave leaves unused.
  double write_cost = 0.675;    // Of a byte, beside a read's.
  double reread_cost = 0.0212;  // Likewise, of weights that each token tile reads again.
  double power_per_output = 1.51e-5;  // One stage on every SM, at the clock that the power allows.
  double power_per_l2_byte = 1.92e-8;
  double blend = 3.53;
};
NG_FITTED StreamCosts kStreamCosts{};

}  // namespace ng::sm90
