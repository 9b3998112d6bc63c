// A launch is bound by its busiest SM, by L2, by memory, or by the card's power. Each gives a time,
// and they are blended so that two near bounds cost more than either. Start and finish come on top.
#include "cuda/sm90/common/plan.hpp"

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "core/grouping.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/ragged/costs.hpp"
#include "cuda/sm90/ragged/order.hpp"
#include "cuda/sm90/stream/costs.hpp"
#include "cuda/sm90/tile/costs.hpp"

namespace ng::sm90 {
namespace {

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
  // Routing is skewed, so a few groups overflow a tile that holds most.
  constexpr double kPopularShare = 0.06;
  constexpr double kPopularity = 4;
  const double popular = std::min(kPopularity * mean, static_cast<double>(problem.m));
  const bool overflows = spread > 0 && variant.streams() && mean < variant.tokens;
  const double more = overflows ? kPopularShare * (std::ceil(popular / variant.tokens) - 1) : 0;
  return {work.tiles / 5 + more, work.slabs / 5,
          std::ceil(std::min<double>(mean + spread, problem.m) / kSlab)};
}

// What one stage of each of the `sharing` blocks on an SM takes: a warpgroup's chain of steps, and
// all the work together.
struct Math {
  double chain;
  double total;
};

// Of a stage. A shard's second is within the error of the costs.
double promotions(const Variant& variant) { return variant.recipe().x_scales(); }

Math stage_math(const StreamCosts& costs, const Variant& variant, double /*tokens*/,
                double sharing) {
  const double math = (costs.per_warpgroup + costs.per_token * variant.tokens) *
                      (variant.scales_stages() ? 1 : costs.unscaled) * promotions(variant);
  return {costs.chain + math, sharing * variant.consumers * math};
}

Math stage_math(const TileCosts& costs, const Variant& variant, double tokens, double /*sharing*/) {
  const double slab = kSlab * variant.rows;
  const double promotion =
      slab * costs.chain_per_output * (variant.scales_stages() ? 1 : costs.unscaled);
  const double chain = std::ceil(tokens / kSlab / variant.consumers) * (costs.chain + promotion) *
                       promotions(variant);
  const double tensor = tokens / kSlab * (slab * costs.tensor_per_output + costs.tensor_per_slab) *
                        (1 + (variant.consumers == 3 ? costs.three_consumers : 0) +
                         (variant.rows % 64 != 0 ? costs.unaligned_scales : 0));
  return {variant.recipe().fast_accumulation ? 0 : chain, tensor};
}

template <class Costs>
double stage_us(const Costs& costs, const Variant& variant, const Tuning& tuning, double tokens,
                double sharing) {
  const double load = sharing * (tokens + tuning.rows) * kStageRowBytes * costs.sm_per_byte;
  const double supply = costs.latency / (tuning.stages - 1);
  const Math math = stage_math(costs, variant, tokens, sharing);
  return blend(costs.stage_blend, {load, supply, math.chain, math.total});
}

// Adding up a tile of this many tokens. Whole warps' sums travel.
template <class Costs>
double split_us(const Costs& costs, const Variant& variant, const Tuning& tuning, double tokens) {
  const double warps = (variant.streams() ? tuning.rows : tokens) / kWarpRows;
  const double outputs = variant.warp_sum_bytes() / 4.0;
  const double received = std::ceil(warps / tuning.split) * (tuning.split - 1);
  return costs.split + tuning.split * costs.split_per_block +
         outputs * (warps * costs.split_per_output + received * costs.split_per_received);
}

// How many tiles' time the busiest cluster spends.
double waves(const GemmProblem& problem, const Variant& variant, double items, double clusters) {
  if (problem.grouping.index.present()) return std::max(1.0, items / clusters + 0.4);
  const double whole = std::floor(items / clusters);
  const double rest = items / clusters - whole;
  if (rest == 0) return whole;
  return whole + (variant.halves_last_wave() && whole > 0 && rest <= 0.5 ? 0.6 : 1);
}

template <class Costs>
double loop_us(const Costs& costs, const GemmProblem& problem, const Variant& variant,
               const Tuning& tuning, const Target& target) {
  constexpr bool kStreams = std::is_same_v<Costs, StreamCosts>;
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const TokenWork work = token_work(problem, variant);
  const auto groups = static_cast<double>(expected_groups(problem));
  const auto rows = static_cast<double>(expected_rows(problem));
  const auto n = static_cast<double>(problem.n);
  const auto k_bytes = static_cast<double>(tiling.k_blocks * kStageRowBytes);

  // Tokens of the mean tile, and of those that set the pace.
  const double loaded =
      kStreams ? std::min<double>(variant.tokens, problem.m) : kSlab * work.slabs / work.tiles;
  const double tallest = std::min<double>(
      variant.tokens, round_up(problem.m, variant.halves_last_wave() ? 2 * kSlab : kSlab));
  const double items = std::ceil(groups * work.tiles / tuning.cluster_m) * tiling.item_cols;
  const double clusters = std::min<double>(items, cluster_capacity(variant, tuning, target));
  const bool mixes = problem.grouping.present() || items > 2 * clusters;
  const double tokens = kStreams || mixes ? loaded : tallest;
  const double outputs = std::min(tokens, rows) * tuning.rows;

  const double alone = resident_clusters(tuning.cluster(), 1, target);
  const double sharing = std::ceil(clusters / alone);
  double epilogue = costs.epilogue + outputs * costs.epilogue_per_output;
  if constexpr (kStreams) epilogue *= 1 + costs.shared_epilogue * (sharing - 1);
  const auto stages = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split));
  const double rounds = waves(problem, variant, items, alone);
  const double sm =
      rounds / sharing * (stages * stage_us(costs, variant, tuning, tokens, sharing) + epilogue);

  const double token_bytes = items * k_bytes * loaded * tuning.cluster_m;
  const double weight_bytes = items * k_bytes * tuning.rows * tuning.cluster_n;
  const double l2 = weight_bytes * costs.l2_per_byte;
  double reads = 1;
  if constexpr (kStreams) reads += costs.reread_cost * std::log2(work.tiles);
  const double idle = 1 - items * tuning.cluster() / (rounds * target.sms());
  const double memory_bytes =
      groups * (n * k_bytes * reads + rows * k_bytes + rows * n * 2 * costs.write_cost);
  const double memory = memory_bytes * (1 + idle * costs.idle_cost) /
                        (target.device->memory_gb_per_s * 1e3 * costs.memory_efficiency);
  const double computed = kStreams ? work.tiles * variant.tokens : work.slabs * kSlab;
  const double power =
      groups * computed * n * tiling.k_blocks * costs.power_per_output / target.device->sm_count +
      (token_bytes + weight_bytes) * costs.power_per_l2_byte;
  double body = blend(costs.blend, {sm, l2, memory, power});

  double ends = costs.launch + outputs / tuning.split * costs.tail_per_output;
  if constexpr (kStreams) {
    if (2 * clusters > cluster_capacity(variant, tuning, target)) ends += costs.crowded_launch;
  } else {
    if (problem.grouping.index.present() && rows > kSlab) body *= 1 + costs.uneven_groups;
    if (tuning.cluster_m * tuning.cluster_n > 1) ends += costs.multicast_launch;
  }
  return body + ends + (tuning.split > 1 ? split_us(costs, variant, tuning, tokens) : 0);
}

}  // namespace

double group_tiles(const GemmProblem& problem, const Variant& variant) {
  return token_work(problem, variant).tiles;
}

double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target) {
  return variant.streams() ? loop_us(kStreamCosts, problem, variant, tuning, target)
                           : loop_us(kTileCosts, problem, variant, tuning, target);
}

double estimate_ragged_us(const GemmProblem& problem, int cluster_size, const Target& target) {
  constexpr Variant kVariant = ragged::kVariant;
  const TokenWork work = token_work(problem, kVariant);
  const auto groups = static_cast<double>(expected_groups(problem));
  const auto rows = static_cast<double>(expected_rows(problem));
  const auto n = static_cast<double>(problem.n);
  const auto stages = static_cast<double>(problem.x_scale_cols());

  // In a run of tiles, only the first waits for its ticket.
  const double per_tile =
      kRaggedCosts.tile * (0.55 + 0.45 / ragged::run_length(static_cast<int>(stages)));
  const auto tile_us = [&](double slabs) {
    return stages * std::max(kRaggedCosts.least_stage, slabs * kRaggedCosts.stage_per_slab) *
               (cluster_size > 1 ? kRaggedCosts.paired_stage : 1) +
           per_tile + slabs * kRaggedCosts.tile_per_slab;
  };
  const double cols = std::ceil(n / (kVariant.rows * cluster_size));
  const double rounds = groups * work.tiles * cols / resident_clusters(cluster_size, 1, target);
  // With few items, all are halved.
  const double longest = tile_us(std::min(work.most_slabs, rounds <= 0.5 ? 2.0 : 4.0));
  const double sm =
      std::max(longest, rounds * tile_us(work.slabs / work.tiles) + kRaggedCosts.tail * longest);

  const double bytes =
      groups * ((n + rows) * stages * kStageRowBytes + rows * n * 2 * kRaggedCosts.write_cost);
  const double memory =
      bytes / (target.device->memory_gb_per_s * 1e3 * kRaggedCosts.memory_efficiency);
  const double power = groups * work.slabs * n * stages / target.device->sm_count *
                           (cluster_size > 1 ? kRaggedCosts.paired_power : kRaggedCosts.power) +
                       memory * kRaggedCosts.memory_power;
  return kRaggedCosts.launch + blend(kRaggedCosts.blend, {sm, memory, power});
}

}  // namespace ng::sm90
