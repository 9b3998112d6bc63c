// The dense loop's costs in µs. A name that the tile loop's table has too means the same here.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct DenseCosts {
  double launch = 1.53;
  double multicast_launch = 0.209;

  double tensor_per_row = 0.000892;  // One stage of a slab, with the tensor cores never idle.
  double tensor_per_slab = 0.0288;
  double per_run = 0.00156;  // More, for each weight scale.
  double chain = 0.0445;     // One stage of a warpgroup that promotes after its wgmmas.
  double chain_per_row = 0.00177;
  double overlapped_chain = 0.082;  // Of one that promotes beside them.
  double overlapped_chain_per_row = 0.000366;
  double unscaled = 0.787;  // The share of a chain that is left without block scales.
  double sm_per_byte = 6.68e-6;
  double multicast_stage = 0.104;  // The share that waiting for a peer adds.
  double latency = 0.549;
  double stage_blend = 7.83;

  double epilogue = 0.312;
  double epilogue_per_output = 1.47e-5;
  double tail_per_output = 1.44e-5;

  double l2_per_byte = 4.16e-8;
  double memory_efficiency = 0.939;
  double idle_cost = 0.252;
  double write_cost = 0.615;
  double power_per_output = 1.3e-5;
  double power_per_l2_byte = 1.89e-8;
  double blend = 3.69;
};
NG_FITTED DenseCosts kDenseCosts{};

}  // namespace ng::sm90
