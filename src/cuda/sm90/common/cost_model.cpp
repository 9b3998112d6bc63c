// A launch is bound by its busiest SM, by L2, by memory, or by the card's power. Each gives a time,
// and they are blended so that two near bounds cost more than either. Start and finish come on top.
#include "cuda/sm90/common/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "core/grouping.hpp"
#include "cuda/sm90/common/occupancy.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/common/tunings.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90 {
namespace {

// In µs, and fitted to `narrowgemm bench --variants` on an H200, above all for the order that it
// gives the configurations. An output is one element of a tile. A name with `stream` in front is
// the stream loop's value of the one without.
struct Model {
  double launch = 1.63;
  double tile_launch = 0.303;       // More, for the tile loop.
  double crowded_stream = 0.375;    // More, if the next launch's blocks cannot start beside these.
  double multicast_launch = 0.453;  // More, with multicast.
  double split = 0.173;
  double stream_split = 0.388;
  double split_per_block = 0.0235;
  double split_per_output = 2.1e-5;      // Of a tile, which each block writes out.
  double split_per_received = 0.000135;  // Of those that the busiest block receives.

  double tensor_per_output = 1.25e-5;  // One stage, with the tensor cores never idle.
  double tensor_per_slab = 0.0438;     // More, for each slab of tokens.
  double three_consumers = 0.167;      // The share that a third warpgroup adds to both.
  double unaligned_scales = 0.197;     // Likewise, weight rows that are no multiple of 64.
  double chain = 0.0131;               // One stage of a warpgroup, apart from:
  double chain_per_output = 3.03e-5;
  double unscaled_promotion = 0.191;  // The share of that which is left without block scales.
  double stream_chain = 0.0245;
  double stream_per_token = 0.00157;
  double stream_per_warpgroup = 0.0495;
  double unscaled_stream = 0.548;
  double sm_per_byte = 6.94e-6;   // Into one SM.
  double memory_latency = 0.627;  // Over which the ring must keep it supplied.
  double stream_latency = 0.364;

  double tile = 0.696;  // Each tile's epilogue, apart from:
  double stream_tile = 0.618;
  double staged_per_output = 2.26e-5;
  double direct_per_output = 2.85e-5;
  double shared_epilogue = 0.0813;   // The share of another block's that delays this one.
  double tail_per_output = 2.43e-5;  // The last tile's, which nothing hides.
  double stream_tail_per_output = 5.13e-5;

  double l2_per_byte = 1.16e-7;  // Of weights. Neighbours' requests for tokens are merged.
  double memory_efficiency = 0.926;
  double idle_cost = 0.204;  // Of the share of the SMs' time that the last wave leaves unused.
  double stream_idle_cost = 0.227;
  double uneven_groups = 0.09;  // The share that tiles of several heights add to the tile loop.
  double write_cost = 0.675;    // Of a byte, beside a read's.
  double stream_reread_cost = 0.0212;  // Likewise, of weights that each token tile reads again.
  double power_per_output = 1.51e-5;   // One stage on every SM, at the clock that the power allows.
  double power_per_l2_byte = 1.92e-8;

  double stage_blend = 6.4;
  double stream_blend = 10.4;
  double blend = 3.53;
};
constexpr Model kModel;

// The same for the ragged loop. Like the others', it leaves out the kernel that lists the tiles.
struct RaggedModel {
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
constexpr RaggedModel kRaggedModel;

// One group's token tiles. Counts on the device are taken to spread about the expected one.
struct TokenWork {
  double tiles = 0;
  double slabs = 0;
  double most_slabs = 0;  // Of a large group.
};

TokenWork token_work(const GemmProblem& problem, const Variant& variant) {
  const auto mean = static_cast<double>(expected_rows(problem));
  const double spread =
      problem.grouping.index.present() ? std::max(0.3 * mean, 2 * std::sqrt(mean)) : 0;
  TokenWork work;
  for (const double deviation : {-0.8, -0.4, 0.0, 0.4, 0.8}) {
    const double rows = std::clamp(mean + deviation * spread, 1.0, static_cast<double>(problem.m));
    work.tiles += std::ceil(rows / variant.tokens);
    work.slabs += std::ceil(rows / kSlab);
  }
  return {work.tiles / 5, work.slabs / 5,
          std::ceil(std::min<double>(mean + spread, problem.m) / kSlab)};
}

// One stage of each of the `sharing` blocks on an SM, for tiles of this many tokens.
double stage_us(const Variant& variant, const Tuning& tuning, double tokens, double sharing) {
  const Recipe recipe = variant.recipe();
  const double load = sharing * (tokens + tuning.rows) * kStageRowBytes * kModel.sm_per_byte;
  const double supply =
      (variant.streams() ? kModel.stream_latency : kModel.memory_latency) / (tuning.stages - 1);
  if (variant.streams()) {
    const double math = (kModel.stream_per_warpgroup + kModel.stream_per_token * variant.tokens) *
                        (variant.scales_stages() ? 1 : kModel.unscaled_stream);
    return blend(kModel.stream_blend,
                 {load, supply, kModel.stream_chain + math, sharing * variant.consumers * math});
  }
  const double slab = kSlab * variant.rows;
  const double chain =
      std::ceil(tokens / kSlab / variant.consumers) *
      (kModel.chain +
       slab * kModel.chain_per_output * (variant.scales_stages() ? 1 : kModel.unscaled_promotion));
  const double tensor = tokens / kSlab *
                        (slab * kModel.tensor_per_output + kModel.tensor_per_slab) *
                        (1 + (variant.consumers == 3 ? kModel.three_consumers : 0) +
                         (variant.rows % 64 != 0 ? kModel.unaligned_scales : 0));
  return blend(kModel.stage_blend, {load, supply, recipe.fast_accumulation ? 0 : chain, tensor});
}

// Adding up a tile of this many tokens. Whole warps' sums travel.
double split_us(const Variant& variant, const Tuning& tuning, double tokens) {
  const double warps = (variant.streams() ? tuning.rows : tokens) / kWarpRows;
  const double outputs = variant.warp_sum_bytes() / 4.0;
  const double received = std::ceil(warps / tuning.split) * (tuning.split - 1);
  return (variant.streams() ? kModel.stream_split : kModel.split) +
         tuning.split * kModel.split_per_block +
         outputs * (warps * kModel.split_per_output + received * kModel.split_per_received);
}

// How many tiles' time the busiest cluster spends.
double waves(const GemmProblem& problem, const Variant& variant, double items, double clusters) {
  if (problem.grouping.index.present()) return std::max(1.0, items / clusters + 0.4);
  const double whole = std::floor(items / clusters);
  const double rest = items / clusters - whole;
  if (rest == 0) return whole;
  return whole + (variant.halves_last_wave() && whole > 0 && rest <= 0.5 ? 0.6 : 1);
}

}  // namespace

double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const TokenWork work = token_work(problem, variant);
  const auto groups = static_cast<double>(expected_groups(problem));
  const auto rows = static_cast<double>(expected_rows(problem));
  const auto n = static_cast<double>(problem.n);
  const auto k_bytes = static_cast<double>(tiling.k_blocks * kStageRowBytes);

  // Tokens of the mean tile, and of those that set the pace.
  const double loaded = variant.streams() ? std::min<double>(variant.tokens, problem.m)
                                          : kSlab * work.slabs / work.tiles;
  const double tallest = std::min<double>(
      variant.tokens, round_up(problem.m, variant.halves_last_wave() ? 2 * kSlab : kSlab));
  const double items = std::ceil(groups * work.tiles / tuning.cluster_m) * tiling.item_cols;
  const double clusters = std::min<double>(items, cluster_capacity(variant, tuning, target));
  const bool mixes = problem.grouping.present() || items > 2 * clusters;
  const double tokens = variant.streams() || mixes ? loaded : tallest;
  const double outputs = std::min(tokens, rows) * tuning.rows;

  const double alone = resident_clusters(tuning.cluster(), 1, target);
  const double sharing = std::ceil(clusters / alone);
  const double per_output = variant.streams() ? kModel.direct_per_output : kModel.staged_per_output;
  const double epilogue =
      ((variant.streams() ? kModel.stream_tile : kModel.tile) + outputs * per_output) *
      (1 + kModel.shared_epilogue * (sharing - 1));
  const auto stages = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split));
  const double rounds = waves(problem, variant, items, alone);
  const double sm =
      rounds / sharing * (stages * stage_us(variant, tuning, tokens, sharing) + epilogue);

  const double token_bytes = items * k_bytes * loaded * tuning.cluster_m;
  const double weight_bytes = items * k_bytes * tuning.rows * tuning.cluster_n;
  const double l2 = weight_bytes * kModel.l2_per_byte;
  const double reread = variant.streams() ? kModel.stream_reread_cost : 0;
  const double idle = 1 - items * tuning.cluster() / (rounds * target.sms());
  const double memory_bytes = groups * (n * k_bytes * (1 + reread * std::log2(work.tiles)) +
                                        rows * k_bytes + rows * n * 2 * kModel.write_cost);
  const double memory =
      memory_bytes * (1 + idle * (variant.streams() ? kModel.stream_idle_cost : kModel.idle_cost)) /
      (target.device->memory_gb_per_s * 1e3 * kModel.memory_efficiency);
  const double computed = variant.streams() ? work.tiles * variant.tokens : work.slabs * kSlab;
  const double power =
      groups * computed * n * tiling.k_blocks * kModel.power_per_output / target.device->sm_count +
      (token_bytes + weight_bytes) * kModel.power_per_l2_byte;
  const bool uneven = problem.grouping.index.present() && !variant.streams() && rows > kSlab;
  const double body =
      blend(kModel.blend, {sm, l2, memory, power}) * (uneven ? 1 + kModel.uneven_groups : 1);

  double ends = kModel.launch + (variant.streams() ? 0 : kModel.tile_launch);
  if (variant.streams() && 2 * clusters > cluster_capacity(variant, tuning, target)) {
    ends += kModel.crowded_stream;
  }
  if (tuning.cluster_m * tuning.cluster_n > 1) ends += kModel.multicast_launch;
  ends += outputs / tuning.split *
          (variant.streams() ? kModel.stream_tail_per_output : kModel.tail_per_output);
  return body + ends + (tuning.split > 1 ? split_us(variant, tuning, tokens) : 0);
}

double estimate_ragged_us(const GemmProblem& problem, int cluster_size, const Target& target) {
  constexpr Variant kVariant = ragged::kVariant;
  const TokenWork work = token_work(problem, kVariant);
  const auto groups = static_cast<double>(expected_groups(problem));
  const auto rows = static_cast<double>(expected_rows(problem));
  const auto n = static_cast<double>(problem.n);
  const auto stages = static_cast<double>(problem.x_scale_cols());

  const auto tile_us = [&](double slabs) {
    return stages * std::max(kRaggedModel.least_stage, slabs * kRaggedModel.stage_per_slab) *
               (cluster_size > 1 ? kRaggedModel.paired_stage : 1) +
           kRaggedModel.tile + slabs * kRaggedModel.tile_per_slab;
  };
  const double cols = std::ceil(n / (kVariant.rows * cluster_size));
  const double rounds = groups * work.tiles * cols / resident_clusters(cluster_size, 1, target);
  // With few items, all are halved.
  const double longest = tile_us(std::min(work.most_slabs, rounds <= 0.5 ? 2.0 : 4.0));
  const double sm =
      std::max(longest, rounds * tile_us(work.slabs / work.tiles) + kRaggedModel.tail * longest);

  const double bytes =
      groups * ((n + rows) * stages * kStageRowBytes + rows * n * 2 * kRaggedModel.write_cost);
  const double memory =
      bytes / (target.device->memory_gb_per_s * 1e3 * kRaggedModel.memory_efficiency);
  const double power = groups * work.slabs * n * stages / target.device->sm_count *
                           (cluster_size > 1 ? kRaggedModel.paired_power : kRaggedModel.power) +
                       memory * kRaggedModel.memory_power;
  return kRaggedModel.launch + blend(kRaggedModel.blend, {sm, memory, power});
}

}  // namespace ng::sm90
