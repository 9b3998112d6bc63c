// The dense loop's costs in µs. A name that the tile loop's table has too means the same here.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct DenseCosts {
  double launch = 1.11;
  double multicast_launch = 0.21;

  double tensor_per_row = 0.000932;  // One stage of a slab, with the tensor cores never idle.
  double tensor_per_slab = 0.0169;
  double per_run = 0.00178;  // More, for each weight scale.
  double chain = 0.0337;     // One stage of a warpgroup that promotes after its wgmmas.
  double chain_per_row = 0.00166;
  double overlapped_chain = 0.0805;  // Of one that promotes beside them.
  double overlapped_chain_per_row = 0.00024;
  double unscaled = 0.831;  // The share of a chain that is left without block scales.
  double sm_per_byte = 6.44e-6;
  double multicast_stage = 0.116;        // The share that waiting for a peer adds.
  double weight_multicast_stage = 0.08;  // Likewise, where the two share weights.
  double latency = 0.421;
  double stage_blend = 5.38;

  double epilogue = 0.387;
  double epilogue_per_output = 1.25e-5;
  double tail_per_output = 1.7e-5;

  double l2_per_byte = 2.79e-8;
  double memory_efficiency = 0.927;
  double idle_cost = 0.243;
  double reread_cost = 0.05;  // Of weights that several blocks load for themselves.
  double write_cost = 1.09;
  double power_per_output = 1.28e-5;
  double power_per_l2_byte = 1.92e-8;
  double blend = 3.54;
};
NG_FITTED DenseCosts kDenseCosts{};

}  // namespace ng::sm90
