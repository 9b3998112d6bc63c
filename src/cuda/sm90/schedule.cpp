#include "cuda/sm90/schedule.hpp"

#include "core/grouping.hpp"

namespace ng::sm90 {
namespace {

// A band's tokens may take this much of L2. Under a long K they still number at least this many,
// which makes a wave's patch of the output about square.
constexpr int64_t kBandBytes = 8 << 20;
constexpr int64_t kMinBandTokens = 2048;

}  // namespace

Tiling tiling_of(const GemmProblem& problem, const Variant& variant, const Tuning& tuning) {
  const int64_t token_tiles = max_token_tiles(problem, variant.tokens);
  return {ceil_div(problem.k * element_bytes(problem.w.dtype), kStageRowBytes), token_tiles,
          ceil_div(token_tiles, tuning.cluster_m),
          ceil_div(problem.n, tuning.rows * tuning.cluster_n)};
}

Schedule make_schedule(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                       int capacity) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const int64_t band_tokens =
      std::max(kMinBandTokens, kBandBytes / (tiling.k_blocks * kStageRowBytes));
  const int64_t bands = ceil_div(tiling.item_rows * tuning.cluster_m * variant.tokens, band_tokens);
  const auto band = static_cast<int>(ceil_div(tiling.item_rows, bands));

  Schedule schedule;
  schedule.m = static_cast<int>(problem.m);
  schedule.k_blocks = static_cast<int>(tiling.k_blocks);
  schedule.tile_tokens = variant.tokens;
  schedule.token_tiles = static_cast<int>(tiling.token_tiles);
  schedule.item_cols = static_cast<int>(tiling.item_cols);
  schedule.halve_last_wave = variant.halves_last_wave() && tiling.items() > capacity;
  schedule.band = Divisor(band);
  schedule.band_items = Divisor(band * schedule.item_cols);
  // A split tile ends in the ring that the next would need, so each has a cluster of its own.
  schedule.clusters = Divisor(static_cast<int>(
      tuning.split > 1 ? tiling.items() : std::min<int64_t>(tiling.items(), capacity)));
  schedule.cluster_size = Divisor(tuning.cluster());
  schedule.cluster_m = Divisor(tuning.cluster_m);
  schedule.tile_warps = Divisor(
      ceil_div(variant.streams() ? tuning.rows : std::min(schedule.m, variant.tokens), kWarpRows));
  schedule.tuning = tuning;
  return schedule;
}

}  // namespace ng::sm90
