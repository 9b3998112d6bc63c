// The 4-bit stream loop's costs in µs.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct W4StreamCosts {
  double launch = 2.13;
  double handover = 0.23;  // More, unless the next launch's blocks fit beside these.
  double split = 0.07;
  double wave = 1.8;       // A block that takes another's place starts with an empty ring,
  double next_tile = 0.3;  // and one that walks a list with a full one.

  double decode = 0.163;  // A scheduler's time for one warp's stage, apart from:
  double per_octet = 0.058;
  double per_packed_octet = 0.063;
  double stall = 0.44;             // The share that a lone warp adds.
  double crowded_clusters = 1.31;  // A factor, where large clusters end up sharing SMs.
  double sums_per_token = 0.0105;

  double reread = 0.41;  // The share of the weights' time, for each further tile of tokens.
  double memory_efficiency = 0.9;
  double blend = 4;
};
NG_FITTED W4StreamCosts kW4StreamCosts{};

}  // namespace ng::sm90
