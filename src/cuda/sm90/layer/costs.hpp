// The layer loop's costs in µs. A unit is 128 elements of a row of x.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct LayerCosts {
  double launch = 0.0851;
  double launch_per_cta = 0.00217;
  double second_job = 0.054;
  double split = 0.295;
  double split_per_block = 0.0397;
  double finish_per_entry = 0.00443;
  double ordered = 0.226;  // In place of that, for an ordered split.
  double ordered_per_entry = 0.00384;
  double ordered_per_block = 0.012;
  double ordered_stage_per_token = 0.0205;

  double copy = 1.18;
  double copy_per_unit = 0.00323;  // Of a CTA.
  double convert = 1.36;
  double convert_per_unit = 0.00516;
  double step = 0.942;  // A norm, an activation, or the search for a row's scale.
  double step_per_unit = 0.00637;
  double exchange = 0.0794;       // More, for one that needs its peers' parts of the row.
  double exposed_input = 0.0884;  // The share of all these that nothing hides.
  double stall = 0.954;

  double stage = 0.137;
  double stage_per_token = 0.00287;
  double stage_per_row = 0.00173;
  double tile = 0.372;
  double two_groups = 0.663;  // The share of those that is left where consumers take turns.
  double sm_per_byte = 7.38e-6;
  double latency = 0.784;  // Of memory, over which the ring must keep the SM supplied.

  double memory_efficiency = 0.902;
  double unused_cost = 0.0899;  // Of SMs that have no CTA.
  double idle_cost = 0.709;
  double blend = 4.4;
};
NG_FITTED LayerCosts kLayerCosts{};

}  // namespace ng::sm90
