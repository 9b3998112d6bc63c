// The skinny kernel's costs in µs.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct SkinnyCosts {
  double launch = 1.18;
  double crowded_launch = 0.128;  // More, if the next launch's blocks cannot start beside these.
  double launch_per_block = 0.00175;  // Up to two for each SM, after which it is hidden.
  double split = 0.159;
  double per_output = 0.000316;

  double block = 0.0672;  // Of an SM's time, apart from:
  double sm_per_byte = 6.41e-6;
  double turn_per_row = 0.00371;  // A warp's work on one chunk, by the rows of its slot.

  double memory_efficiency = 0.956;
  double idle_cost = 0.162;  // Of the share of the SMs' time that the last wave leaves unused.

  double blend = 2.26;
};
NG_FITTED SkinnyCosts kSkinnyCosts{};

}  // namespace ng::sm90
