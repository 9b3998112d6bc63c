#include "cuda/sm90/w4_stream/plan.hpp"

#include <algorithm>
#include <utility>

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/w4_stream/costs.hpp"

namespace ng::sm90::w4 {
namespace {

// The scheduler knows tiles by the FP8 stream loop's variants.
Variant shape_of(const StreamDesign& design, int rows) {
  return stream(kBf16, design.tokens, rows);
}

Tiling tiling_of(const GemmProblem& problem, const StreamDesign& design, int rows) {
  return sm90::tiling_of(problem, shape_of(design, rows), {.rows = rows});
}

// Only the device knows the length of a list, so blocks stay and take its tiles in turn.
bool persists(const GemmProblem& problem, const StreamTuning& tuning) {
  return is_listed(problem) && tuning.split == 1;
}

const char* refusal(const GemmProblem& problem, const StreamDesign& design, const Target& target) {
  if (const char* reason = operand_refusal(problem)) return reason;
  if (target.options.batch_invariant) {
    return "it adds in another order than the kernels for many tokens";
  }
  if (design.packed() && !has_aligned_words(problem.x.scales)) {
    return "layout: x_scale and its rows must start at multiples of 4 bytes";
  }
  return tiling_of(problem, design, kSlab).items() > kMaxItems ? "it counts its tiles in 32 bits"
                                                               : nullptr;
}

int resident_blocks(const GemmProblem& problem, const StreamDesign& design,
                    const StreamTuning& tuning, const DeviceInfo& device) {
  constexpr int kWarpsPerSm = 4 * (16384 / 32 / kStreamRegisters);
  return sm90::resident_blocks(layout_of(problem, design, tuning).total,
                               kWarpsPerSm * 32 / tuning.threads(), device);
}

// The time that a scheduler gives to one warp's stage, when it has `warps` that fill each other's
// stalls.
double stage_us(const StreamDesign& design, double warps) {
  const W4StreamCosts& costs = kW4StreamCosts;
  const double octet_us = design.packed() ? costs.per_packed_octet : costs.per_octet;
  return (costs.decode + octet_us * design.tokens / 8) * (1 + costs.stall / warps);
}

double estimate_us(const GemmProblem& problem, const StreamDesign& design,
                   const StreamTuning& tuning, const Target& target) {
  const W4StreamCosts& costs = kW4StreamCosts;
  const DeviceInfo& device = *target.device;
  const Variant shape = shape_of(design, tuning.rows);
  const int64_t tiles = expected_tiles(problem, shape);
  const int alone = resident_clusters(tuning.split, 1, target);
  const int64_t per_sm = ceil_div(tiles, alone);
  const int64_t room = target.limits_sms() ? 1 : resident_blocks(problem, design, tuning, device);
  const double warps = tuning.consumer_warps() / 4.0;  // On each scheduler.
  const auto turns =
      static_cast<double>(ceil_div(ceil_div(problem.k, kStageK), tuning.split * tuning.teams));
  double block_us = turns * stage_us(design, static_cast<double>(std::min(per_sm, room)) * warps);
  if (per_sm == 1 && room > 1 && tuning.split > 2 && 4 * tiles > 3 * int64_t{alone})
    block_us *= costs.crowded_clusters;
  const double compute_us =
      static_cast<double>(per_sm) * warps * (block_us + costs.sums_per_token * design.tokens);
  const double reads = 1 + costs.reread * (group_tiles(problem, shape) - 1);
  const double memory_us = reads * weights_us(problem, device) / costs.memory_efficiency;
  const double wave_us = persists(problem, tuning) ? costs.next_tile : costs.wave;
  return costs.launch + blend(costs.blend, {compute_us, memory_us}) +
         wave_us * static_cast<double>(ceil_div(per_sm, room) - 1) +
         (tuning.split > 1 ? costs.split : 0) + (per_sm < room ? 0 : costs.handover);
}

// Adds the deepest ring for each number of blocks on an SM, but none deeper than a block's work.
void add_configs(const GemmProblem& problem, const StreamDesign& design, StreamTuning tuning,
                 const Target& target, std::vector<Config>& configs) {
  const Tiling tiling = tiling_of(problem, design, tuning.rows);
  if (tuning.split * tuning.teams > tiling.k_blocks) return;
  const int64_t tiles = persists(problem, tuning) ? ceil_div(tiling.items(), target.sms()) : 1;
  const auto work = static_cast<int>(
      std::clamp<int64_t>(tiles * ceil_div(tiling.k_blocks, tuning.split), kMinStages, kMaxSlots));
  int last_blocks = 0;
  for (tuning.stages = round_up(work, tuning.teams); tuning.stages >= kMinStages;
       tuning.stages -= tuning.teams) {
    const int blocks = resident_blocks(problem, design, tuning, *target.device);
    if (std::exchange(last_blocks, blocks) == blocks) continue;
    if (tuning.split > 1 && tiling.items() > resident_clusters(tuning.split, blocks, target))
      continue;
    configs.push_back({.values = {tuning.rows, tuning.teams, tuning.split, tuning.stages},
                       .estimated_us = estimate_us(problem, design, tuning, target),
                       .scratch_bytes = list_bytes(problem, design.tokens),
                       .tile_tokens = design.tokens});
  }
}

const char* configure(const GemmProblem& problem, const StreamDesign& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = refusal(problem, design, target)) return reason;
  add_configs(problem, design, {kSlab, 1, 1, 0}, target, configs);
  add_configs(problem, design, {2 * kSlab, 1, 1, 0}, target, configs);
  for (int split = 1; split <= NG_MAX_CLUSTER; ++split) {
    add_configs(problem, design, {kSlab, 2, split, 0}, target, configs);
  }
  return nullptr;
}

KernelInfo describe_stream(const StreamDesign& design) {
  KernelInfo info = describe("stream", design, design.tokens, 2 * kSlab);
  info.requirements = "rows of x and w contiguous and at multiples of 16 bytes; of scales, 4 bytes";
  info.tags = "mma tma latency";
  info.parameters = {"rows", "teams", "split", "stages"};
  return info;
}

}  // namespace

StreamLayout layout_of(const GemmProblem& problem, const StreamDesign& design,
                       const StreamTuning& tuning) {
  return stream_layout(design, tuning, persists(problem, tuning));
}

Schedule schedule_of(const GemmProblem& problem, const StreamDesign& design,
                     const StreamTuning& tuning, const Target& target) {
  const int blocks = resident_blocks(problem, design, tuning, *target.device);
  const bool stays = persists(problem, tuning) || target.limits_sms();
  Schedule schedule = make_schedule(problem, shape_of(design, tuning.rows),
                                    {.rows = tuning.rows, .split = tuning.split},
                                    stays ? resident_clusters(1, blocks, target) : INT32_MAX);
  if (!is_listed(problem)) schedule.take_groups_in_turn();
  return schedule;
}

std::vector<Kernel<GemmProblem>> stream_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    const auto& values = config.values;
    return launch_stream(problem, index, {values[0], values[1], values[2], values[3]}, launch);
  };
  return kernels_of(kStreamDesigns, describe_stream, configure, start);
}

}  // namespace ng::sm90::w4
