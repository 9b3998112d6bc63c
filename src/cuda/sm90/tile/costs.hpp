// The tile loop's costs in µs. A name that the stream loop's table has too means the same here.
#pragma once

#include "cuda/sm90/common/fitted.hpp"

namespace ng::sm90 {

struct TileCosts {
  double launch = 1.93;
  double multicast_launch = 0.453;  // More, with multicast.
  double split = 0.54;
  double split_per_block = 0.0252;
  double split_per_output = 3.13e-5;
  double split_per_received = 0.000144;

  double tensor_per_output = 1.25e-5;  // One stage, with the tensor cores never idle.
  double tensor_per_slab = 0.0438;     // More, for each slab of tokens.
  double three_consumers = 0.167;      // The share that a third warpgroup adds to both.
  double unaligned_scales = 0.197;     // Likewise, weight rows that are no multiple of 64.
  double chain = 0.0131;
  double chain_per_output = 3.03e-5;
  double unscaled = 0.191;  // The share of that which is left without block scales.
  double sm_per_byte = 6.94e-6;
  double latency = 0.627;
  double stage_blend = 6.4;

  double epilogue = 0.696;
  double epilogue_per_output = 2.26e-5;
  double tail_per_output = 2.43e-5;

  double l2_per_byte = 1.16e-7;
  double memory_efficiency = 0.926;
  double idle_cost = 0.204;
  double write_cost = 0.675;
  double power_per_output = 1.51e-5;
  double power_per_l2_byte = 1.92e-8;
  double uneven_groups = 0.09;  // The share that tiles of several heights add.
  double blend = 3.53;
};
NG_FITTED TileCosts kTileCosts{};

}  // namespace ng::sm90
