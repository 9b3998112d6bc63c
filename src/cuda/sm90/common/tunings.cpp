#include "cuda/sm90/common/plan.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/sm90/common/limits.hpp"

namespace ng::sm90 {
namespace {

int shared_budget(const DeviceInfo& device, int blocks) {
  return std::min(device.shared_bytes_per_block,
                  device.shared_bytes_per_sm / blocks - kReservedSharedBytes);
}

// Gives the tuning the deepest ring that fits, but none deeper than a block's whole work.
bool fit_ring(const Variant& variant, int budget, int64_t work, Tuning& tuning) {
  const int stage_bytes = (variant.tokens + tuning.rows) * kStageRowBytes;
  const int useful = static_cast<int>(std::clamp<int64_t>(work, kMinStages, max_stages(variant)));
  for (tuning.stages = std::min(useful, budget / stage_bytes); tuning.stages >= kMinStages;
       --tuning.stages) {
    if (shared_layout(variant, tuning).total <= budget) return true;
  }
  return false;
}

void add_stream_tunings(const GemmProblem& problem, const Variant& variant, const Target& target,
                        Tuning tuning, std::vector<Tuning>& tunings) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const int64_t work = tuning.split > 1 ? ceil_div(tiling.k_blocks, tuning.split)
                                        : tiling.k_blocks * ceil_div(tiling.items(), target.sms());
  int last_stages = 0;
  for (int blocks = variant.blocks_per_sm(); blocks >= 1; --blocks) {
    if (!fit_ring(variant, shared_budget(*target.device, blocks), work, tuning)) continue;
    if (std::exchange(last_stages, tuning.stages) == tuning.stages) continue;
    if (tuning.split == 1 || tiling.items() <= cluster_capacity(variant, tuning, target)) {
      tunings.push_back(tuning);
    }
  }
}

void add_tile_tunings(const GemmProblem& problem, const Variant& variant, const Target& target,
                      Tuning tuning, std::vector<Tuning>& tunings) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  if (tuning.cluster_m > tiling.token_tiles ||
      tuning.cluster_n > ceil_div(problem.n, tuning.rows) || tuning.cluster() > target.sms() ||
      target.device->clusters[tuning.cluster() - 1] == 0) {
    return;
  }
  // Neighbouring tiles of a list need not share their weights.
  if (tuning.cluster_m > 1 && problem.grouping.present()) return;
  if (!fit_ring(variant, shared_budget(*target.device, 1), max_stages(variant), tuning)) return;
  if (tuning.split == 1 || tiling.items() <= cluster_capacity(variant, tuning, target)) {
    tunings.push_back(tuning);
  }
}

}  // namespace

int cluster_capacity(const Variant& variant, const Tuning& tuning, const Target& target) {
  const int bytes = shared_layout(variant, tuning).total;
  return resident_clusters(tuning.cluster(),
                           resident_blocks(bytes, variant.blocks_per_sm(), *target.device), target);
}

std::vector<Tuning> tunings_for(const GemmProblem& problem, const Variant& variant,
                                const Target& target) {
  std::vector<Tuning> tunings;
  // Unsplit, both loops add the same terms in the same order, whatever the tile.
  const int64_t k_blocks = tiling_of(problem, variant, {.rows = variant.rows}).k_blocks;
  const int64_t max_split = target.options.batch_invariant || !variant.can_split()
                                ? 1
                                : std::min<int64_t>(NG_MAX_CLUSTER, k_blocks);
  if (variant.streams()) {
    for (int rows = variant.rows; rows > variant.rows - kSlab; rows -= kWarpRows) {
      for (int split = 1; split <= max_split; ++split) {
        add_stream_tunings(problem, variant, target, {.rows = rows, .split = split}, tunings);
      }
    }
  } else {
    constexpr std::array<std::pair<int, int>, 5> kClusters{
        {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}}};
    for (const auto& [m, n] : kClusters) {
      add_tile_tunings(problem, variant, target,
                       {.rows = variant.rows, .cluster_m = m, .cluster_n = n}, tunings);
    }
    for (int split = 2; split <= max_split; ++split) {
      add_tile_tunings(problem, variant, target, {.rows = variant.rows, .split = split}, tunings);
    }
  }
  return tunings;
}

}  // namespace ng::sm90
