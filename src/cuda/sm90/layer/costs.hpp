// The layer loop's costs in µs. A unit is 128 elements of a row of x.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct LayerCosts {
  double launch = 0.105;
  double launch_per_cta = 0.00243;
  double second_job = 0.0678;
  double split = 0.274;
  double split_per_block = 0.041;
  double finish_per_entry = 0.00572;
  double ordered = 0.15;  // In place of that, for an ordered split.
  double ordered_per_entry = 0.003;
  double ordered_per_block = 0.005;
  double ordered_stage_per_token = 0.006;

  double copy = 1.06;
  double copy_per_unit = 0.00292;  // Of a CTA.
  double convert = 1.32;
  double convert_per_unit = 0.0049;
  double step = 0.841;  // A norm, an activation, or the search for a row's scale.
  double step_per_unit = 0.00688;
  double exchange = 0.0863;      // More, for one that needs its peers' parts of the row.
  double exposed_input = 0.105;  // The share of all these that nothing hides.
  double stall = 0.964;

  double stage = 0.14;
  double stage_per_token = 0.00354;
  double stage_per_row = 0.00175;
  double tile = 0.407;
  double two_groups = 0.596;  // The share of those that is left where consumers take turns.
  double sm_per_byte = 7.75e-6;
  double latency = 0.798;  // Of memory, over which the ring must keep the SM supplied.

  double memory_efficiency = 0.91;
  double unused_cost = 0.0653;  // Of SMs that have no CTA.
  double idle_cost = 0.747;
  double blend = 4.15;
};
NG_FITTED LayerCosts kLayerCosts{};

}  // namespace ng::sm90
