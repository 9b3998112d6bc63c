// The 4-bit tile loop's costs, in µs or in cycles.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct W4TileCosts {
  double launch = 3;
  double widen_launch = 1.46;
  double split_per_output = 1.33e-4;

  double cycles_per_us = 1750;
  double decode_cycles = 62;  // A warpgroup's, for 16 of K.
  double packed_decode_cycles = 49;
  double stall_cycles = 42;  // Likewise, if it is alone.
  double packed_stall_cycles = 20;
  double step_blend = 4;
  double store_cycles = 14.5;  // For each token of a tile.

  double memory_efficiency = 0.9;
  double blend = 4;
};
NG_FITTED W4TileCosts kW4TileCosts{};

}  // namespace ng::sm90
