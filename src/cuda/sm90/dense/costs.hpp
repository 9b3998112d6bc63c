// The dense loop's costs in µs. A name that the tile loop's table has too means the same here.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct DenseCosts {
  double launch = 1.9;
  double multicast_launch = 0.3;

  double tensor_per_row = 0.00119;  // One stage of a slab, with the tensor cores never idle.
  double tensor_per_slab = 0.015;
  double per_piece = 0.01;  // More, for a slab that is taken in two.
  double per_run = 0.001;   // More, for each weight scale.
  double chain = 0.08;      // One stage of a warpgroup that promotes after its wgmmas.
  double chain_per_row = 0.0015;
  double overlapped_chain = 0.07;  // Of one that promotes beside them.
  double overlapped_chain_per_row = 0.0008;
  double unscaled = 0.9;  // The share of a chain that is left without block scales.
  double sm_per_byte = 6.5e-6;
  double multicast_stage = 0.03;  // The share that waiting for a peer adds.
  double latency = 0.8;
  double stage_blend = 8;

  double epilogue = 0.2;
  double epilogue_per_output = 1.5e-5;
  double tail_per_output = 3e-5;

  double l2_per_byte = 1.16e-7;
  double memory_efficiency = 0.96;
  double idle_cost = 0.2;
  double write_cost = 0.675;
  double power_per_output = 1.51e-5;
  double power_per_l2_byte = 1.92e-8;
  double blend = 5;
};
NG_FITTED DenseCosts kDenseCosts{};

}  // namespace ng::sm90
