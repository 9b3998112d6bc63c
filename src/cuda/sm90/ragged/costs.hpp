// The ragged loop's costs in µs.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct RaggedCosts {
  double launch = 3.83;
  double least_stage = 0.222;
  double stage_per_slab = 0.136;
  double paired_stage = 1.13;  // A factor, with multicast.
  double tile = 0.563;         // Each tile's epilogue, apart from:
  double tile_per_slab = 0.213;
  double tail = 0.487;  // In tiles.
  double memory_efficiency = 0.942;
  double write_cost = 0.481;
  double power = 0.00145;  // One stage of a slab and a row of weights.
  double paired_power = 0.00122;
  double memory_power = 0.467;  // The share of the memory's time that adds to that.
  double blend = 6.85;
};
NG_FITTED RaggedCosts kRaggedCosts{};

}  // namespace ng::sm90
