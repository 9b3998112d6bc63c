// A launch is bound by its busiest SM, by L2, by memory, or by the card's power. Each gives a time,
// and they are blended so that two near bounds cost more than either. Start and finish come on top.
#include "cuda/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "core/grouping.hpp"
#include "cuda/sm90/occupancy.hpp"
#include "cuda/sm90/tunings.hpp"

namespace ng::sm90 {
namespace {

// In µs, and fitted to `narrowgemm bench --variants` on an H200. An output is one element of a
// tile.
struct Model {
  double launch = 1.13;
  double tile_launch = 0.107;        // More, for the tile loop.
  double crowded_launch = 0.476;     // More, if the next launch's blocks cannot start beside these.
  double multicast_launch = 0.0267;  // More, with multicast.
  double split = 0.522;
  double split_per_block = 0.02;
  double split_per_output = 4.47e-5;     // Of a tile, which each block writes out.
  double split_per_received = 0.000126;  // Of those that the busiest block receives.

  double tensor_per_output = 1.6e-5;  // One stage, with the tensor cores never idle.
  double tensor_per_slab = 0.00987;   // More, for each slab of tokens.
  double unrolled = 0.389;            // The share of both which is left in an unrolled loop.
  double chain = 0.0173;              // One stage of a warpgroup of the tile loop, apart from:
  double chain_per_output = 2.97e-5;
  double unscaled_promotion = 0.153;  // The share of that which is left without block scales.
  double stream_chain = 0.019;        // The same in the stream loop.
  double stream_per_token = 0.0012;
  double stream_per_warpgroup = 0.0652;
  double unscaled_stream = 0.611;
  double sm_per_byte = 6.86e-6;  // Into one SM.
  double shared_load = 1.14;     // The share of that which is left under multicast.
  double memory_latency = 0.91;  // Over which the ring must keep it supplied.

  double tile = 0.457;  // Each tile's epilogue, apart from:
  double stream_tile = 0.637;
  double staged_per_output = 2.74e-5;
  double direct_per_output = 3.56e-5;
  double tail_per_output = 7.61e-5;  // The last tile's, which nothing hides.

  double stream_tail_per_output = 9.95e-5;

  double l2_per_byte = 7.41e-8;
  double merged_tokens =
      0.17;  // The share of token loads that L2 sees, once neighbours' have merged.
  double memory_efficiency = 1;
  double write_cost = 0.108;          // Of a byte, beside a read's.
  double reread_cost = 0.00927;       // Likewise, of weights that each token tile reads again.
  double power_per_output = 1.33e-5;  // One stage on every SM, at the clock that the power allows.
  double power_per_l2_byte = 7.86e-9;

  double stage_blend = 4.5;
  double blend = 2.46;
};
constexpr Model kModel;

double blend(double exponent, std::initializer_list<double> bounds) {
  double sum = 0;
  for (const double bound : bounds) sum += std::pow(bound, exponent);
  return std::pow(sum, 1 / exponent);
}

// One group's token tiles. Counts on the device are taken to spread about the expected one.
struct TokenWork {
  double tiles = 0;
  double slabs = 0;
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
  return {work.tiles / 5, work.slabs / 5};
}

// One stage of each of the `sharing` blocks on an SM, for tiles of this many tokens.
double stage_us(const Variant& variant, const Tuning& tuning, double tokens, double sharing) {
  const Recipe recipe = variant.recipe();
  const double load = sharing * (tokens + tuning.rows) * kStageRowBytes * kModel.sm_per_byte *
                      (tuning.cluster_m * tuning.cluster_n > 1 ? kModel.shared_load : 1);
  const double supply = kModel.memory_latency / (tuning.stages - 1);
  if (variant.streams()) {
    const double math = (kModel.stream_per_warpgroup + kModel.stream_per_token * variant.tokens) *
                        (variant.scales_stages() ? 1 : kModel.unscaled_stream);
    return blend(kModel.stage_blend,
                 {load, supply, kModel.stream_chain + math, sharing * variant.consumers * math});
  }
  const double slab = kSlab * variant.rows;
  const double chain =
      std::ceil(tokens / kSlab / variant.consumers) *
      (kModel.chain +
       slab * kModel.chain_per_output * (variant.scales_stages() ? 1 : kModel.unscaled_promotion));
  const double tensor = tokens / kSlab *
                        (slab * kModel.tensor_per_output + kModel.tensor_per_slab) *
                        (variant.unrolls_slots() ? kModel.unrolled : 1);
  return blend(kModel.stage_blend, {load, supply, recipe.fast_accumulation ? 0 : chain, tensor});
}

// Adding up a tile of this many tokens. Whole warps' sums travel.
double split_us(const Variant& variant, const Tuning& tuning, double tokens) {
  const double warps = (variant.streams() ? tuning.rows : tokens) / kWarpRows;
  const double outputs = variant.warp_sum_bytes() / 4.0;
  const double received = std::ceil(warps / tuning.split) * (tuning.split - 1);
  return kModel.split + tuning.split * kModel.split_per_block +
         outputs * (warps * kModel.split_per_output + received * kModel.split_per_received);
}

// How many tiles' time the busiest cluster spends.
double waves(const GemmProblem& problem, const Variant& variant, double items, double clusters) {
  if (problem.grouping.index.present()) return std::max(1.0, items / clusters + 0.4);
  const double whole = std::floor(items / clusters);
  const double rest = items / clusters - whole;
  if (rest == 0) return whole;
  return whole + (variant.halves_last_wave() && rest <= 0.5 ? 0.6 : 1);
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
  const double tallest = std::min<double>(variant.tokens, round_up(problem.m, kSlab));
  const double items = std::ceil(groups * work.tiles / tuning.cluster_m) * tiling.item_cols;
  const double clusters = std::min<double>(items, cluster_capacity(variant, tuning, target));
  const bool mixes = problem.grouping.present() || items > 2 * clusters;
  const double tokens = variant.streams() || mixes ? loaded : tallest;
  const double outputs = std::min(tokens, rows) * tuning.rows;

  const double alone = resident_clusters(tuning.cluster(), 1, target);
  const double sharing = std::ceil(clusters / alone);
  const double per_output = variant.streams() ? kModel.direct_per_output : kModel.staged_per_output;
  const double epilogue =
      (variant.streams() ? kModel.stream_tile : kModel.tile) + outputs * per_output;
  const auto stages = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split));
  const double sm = waves(problem, variant, items, alone) / sharing *
                    (stages * stage_us(variant, tuning, tokens, sharing) + epilogue);

  const double l2_bytes =
      items * k_bytes *
      (loaded * tuning.cluster_m * kModel.merged_tokens + tuning.rows * tuning.cluster_n);
  const double memory_bytes =
      groups * (n * k_bytes * (1 + kModel.reread_cost * std::log2(work.tiles)) + rows * k_bytes +
                rows * n * 2 * kModel.write_cost);
  const double memory =
      memory_bytes / (target.device->memory_gb_per_s * 1e3 * kModel.memory_efficiency);
  const double computed = variant.streams() ? work.tiles * variant.tokens : work.slabs * kSlab;
  const double power =
      groups * computed * n * tiling.k_blocks * kModel.power_per_output / target.device->sm_count +
      l2_bytes * kModel.power_per_l2_byte;
  const double body = blend(kModel.blend, {sm, l2_bytes * kModel.l2_per_byte, memory, power});

  double ends = kModel.launch + (variant.streams() ? 0 : kModel.tile_launch);
  if (2 * clusters > cluster_capacity(variant, tuning, target)) ends += kModel.crowded_launch;
  if (tuning.cluster_m * tuning.cluster_n > 1) ends += kModel.multicast_launch;
  ends += outputs / tuning.split *
          (variant.streams() ? kModel.stream_tail_per_output : kModel.tail_per_output);
  return body + ends + (tuning.split > 1 ? split_us(variant, tuning, tokens) : 0);
}

}  // namespace ng::sm90
