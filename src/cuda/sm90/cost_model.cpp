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
  double launch = 0.794;
  double tile_launch = 0.777;       // More, for the tile loop.
  double crowded_launch = 0.84;     // More, if the next launch's blocks cannot start beside these.
  double multicast_launch = 0.014;  // More, with multicast.
  double split = 0.62;
  double split_per_block = 0.0664;
  double split_per_output = 0.000327;

  double tensor_per_output = 1.78e-5;  // One stage, with the tensor cores never idle.
  double chain = 0.104;                // One stage of a warpgroup of the tile loop, apart from:
  double chain_per_output = 4.66e-6;
  double unscaled_promotion = 0.395;  // The share of that which is left without block scales.
  double stream_chain = 0.0387;       // The same in the stream loop.
  double stream_per_token = 0.00166;
  double stream_per_warpgroup = 0.0407;
  double unscaled_stream = 0.792;
  double sm_per_byte = 7.79e-6;   // Into one SM.
  double memory_latency = 0.934;  // Over which the ring must keep it supplied.

  double tile = 0.621;  // Each tile's epilogue, apart from:
  double staged_per_output = 1.95e-5;
  double direct_per_output = 0.000108;
  double tail_per_output = 9.11e-5;  // The last tile's, which nothing hides.

  double l2_per_byte = 1.43e-7;
  double memory_efficiency = 1.14;
  double write_cost = 0.383;          // Of a byte, beside a read's.
  double reread_cost = 0.0242;        // Likewise, of weights that each token tile reads again.
  double power_per_output = 7.14e-6;  // One stage on every SM, at the clock that the power allows.
  double power_per_l2_byte = 3.69e-9;

  double stage_blend = 2.69;
  double blend = 4.24;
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
  const double load = sharing * (tokens + tuning.rows) * kStageRowBytes * kModel.sm_per_byte;
  const double supply = kModel.memory_latency / (tuning.stages - 1);
  if (variant.streams()) {
    const double math = (kModel.stream_per_warpgroup + kModel.stream_per_token * variant.tokens) *
                        (variant.scales_stages() ? 1 : kModel.unscaled_stream);
    return blend(kModel.stage_blend,
                 {load, supply, kModel.stream_chain + math, sharing * variant.consumers * math});
  }
  const double slab = kSlab * variant.rows;
  const double chain =
      std::max(1.0, tokens / kSlab / variant.consumers) *
      (kModel.chain +
       slab * kModel.chain_per_output * (variant.scales_stages() ? 1 : kModel.unscaled_promotion));
  return blend(kModel.stage_blend, {load, supply, recipe.fast_accumulation ? 0 : chain,
                                    tokens * variant.rows * kModel.tensor_per_output});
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
  const double epilogue = tuning.split > 1 ? 0 : kModel.tile + outputs * per_output;
  const auto stages = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split));
  const double sm = waves(problem, variant, items, alone) / sharing *
                    (stages * stage_us(variant, tuning, tokens, sharing) + epilogue);

  const double l2_bytes =
      items * k_bytes * (loaded * tuning.cluster_m + tuning.rows * tuning.cluster_n);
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
  if (tuning.split == 1) return body + ends + outputs * kModel.tail_per_output;
  return body + ends + kModel.split + tuning.split * kModel.split_per_block +
         sharing * outputs * kModel.split_per_output;
}

}  // namespace ng::sm90
