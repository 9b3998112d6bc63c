#include "cuda/sm90/common/schedule.hpp"

#include "core/grouping.hpp"

namespace ng::sm90 {
namespace {

// Groups share no weights, so a band gains nothing by holding several.
constexpr int64_t kMinGroupedBandTokens = 512;

Share share_of(const Tuning& tuning, int k_blocks, int rank) {
  if (tuning.split > 1) {
    return {.k_begin = k_blocks * rank / tuning.split,
            .k_end = k_blocks * (rank + 1) / tuning.split};
  }
  Share share{.k_end = k_blocks,
              .rank_m = static_cast<uint8_t>(rank % tuning.cluster_m),
              .rank_n = static_cast<uint8_t>(rank / tuning.cluster_m)};
  for (int other = 0; other < tuning.cluster(); ++other) {
    if (other / tuning.cluster_m == share.rank_n) share.w_ranks |= 1 << other;
    if (other % tuning.cluster_m == share.rank_m) share.x_ranks |= 1 << other;
  }
  return share;
}

}  // namespace

Tiling tiling_of(const GemmProblem& problem, const Variant& variant, const Tuning& tuning) {
  const int64_t token_tiles = max_token_tiles(problem, variant.tokens);
  return {ceil_div(problem.k * problem.w.format.bits(), 8 * kStageRowBytes), token_tiles,
          ceil_div(token_tiles, tuning.cluster_m),
          ceil_div(problem.n, tuning.rows * tuning.cluster_n)};
}

BoxHeights token_box_heights(const GemmProblem& problem, const Schedule& schedule) {
  const int tile = std::min(schedule.tile_tokens, schedule.m);
  std::array<int, kTokenBoxes> wanted{kSlab, 2 * kSlab, 3 * kSlab, tile};
  if (!problem.grouping.present()) {
    const int half = schedule.halve_last_wave ? schedule.tile_tokens / 2 : tile;
    wanted = {schedule.m % half, schedule.m % tile, half, tile};
  }
  BoxHeights heights{};
  std::ranges::transform(wanted, heights.begin(), [&](int rows) {
    return static_cast<int16_t>(rows == 0 ? tile : std::min(rows, tile));
  });
  std::ranges::sort(heights);
  return heights;
}

Schedule make_schedule(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                       int capacity) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const int64_t tokens =
      std::min(band_tokens(tiling.k_blocks),
               problem.grouping.present() ? std::max(kMinGroupedBandTokens, expected_rows(problem))
                                          : INT64_MAX);
  const int64_t bands = ceil_div(tiling.item_rows * tuning.cluster_m * variant.tokens, tokens);
  const auto band = static_cast<int>(ceil_div(tiling.item_rows, bands));

  Schedule schedule;
  schedule.m = static_cast<int>(problem.m);
  schedule.n = static_cast<int>(problem.n);
  schedule.k_blocks = static_cast<int>(tiling.k_blocks);
  schedule.tile_tokens = variant.tokens;
  schedule.item_cols = static_cast<int>(tiling.item_cols);
  schedule.halve_last_wave = variant.halves_last_wave() && tiling.items() > capacity;
  schedule.band = Divisor(band);
  schedule.band_items = Divisor(band * schedule.item_cols);
  // A split tile ends in the ring that the next would need, so each has a cluster of its own.
  schedule.clusters = Divisor(static_cast<int>(
      tuning.split > 1 ? tiling.items() : std::min<int64_t>(tiling.items(), capacity)));
  schedule.cluster_size = Divisor(tuning.cluster());
  schedule.cluster_m = Divisor(tuning.cluster_m);
  schedule.group_tiles = Divisor(ceil_div(schedule.m, variant.tokens));
  schedule.group_cols = Divisor(schedule.item_cols);
  schedule.tile_warps =
      ceil_div(variant.streams() ? tuning.rows : std::min(schedule.m, variant.tokens), kWarpRows);
  schedule.tuning = tuning;
  schedule.sharers = tuning.cluster_m * tuning.cluster_n;
  schedule.items = schedule.items_of(static_cast<int>(tiling.token_tiles));
  if (!problem.grouping.present()) {
    schedule.plain_items = std::min(schedule.items.whole, schedule.band_items.value());
  }
  for (int rank = 0; rank < tuning.cluster(); ++rank) {
    schedule.shares[rank] = share_of(tuning, schedule.k_blocks, rank);
  }
  return schedule;
}

}  // namespace ng::sm90
