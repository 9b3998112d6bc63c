#include "cuda/sm90/w4_stream/plan.hpp"

#include <algorithm>
#include <utility>

#include "core/nvfp4_problem.hpp"
#include "cuda/sm90/common/occupancy.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/common/w4_planning.hpp"

namespace ng::sm90::nvfp4 {
namespace {

const char* refusal(const GemmProblem& problem, const StreamDesign& design, const Target& target) {
  if (const char* reason = operand_refusal(problem)) return reason;
  if (target.options.batch_invariant) {
    return "it adds in another order than the kernels for many tokens";
  }
  if (design.packed() && !has_aligned_words(problem.x.scales)) {
    return "layout: x_scale and its rows must start at multiples of 4 bytes";
  }
  return stream_tiles(problem, design, kSlab) > kMaxItems ? "it counts its tiles in 32 bits"
                                                          : nullptr;
}

int resident_blocks(const StreamDesign& design, const StreamTuning& tuning,
                    const DeviceInfo& device) {
  constexpr int kWarpsPerSm = 4 * (16384 / 32 / kStreamRegisters);
  return sm90::resident_blocks(stream_layout(design, tuning).total,
                               kWarpsPerSm * 32 / tuning.threads(), device);
}

// The time that a scheduler gives to one warp's stage, when it has `warps` that fill each other's
// stalls.
double stage_us(const StreamDesign& design, double warps) {
  constexpr double kWidenUs = 0.163;
  const double octet_us = design.packed() ? 0.063 : 0.058;
  return (kWidenUs + octet_us * design.tokens / 8) * (1 + 0.44 / warps);
}

// Fitted to an H200, on 18 shapes with up to 128 tokens.
double estimate_us(const GemmProblem& problem, const StreamDesign& design,
                   const StreamTuning& tuning, const Target& target) {
  constexpr double kLaunchUs = 2.13;
  constexpr double kWaveUs = 1.8;  // A block that takes another's place starts with an empty ring.
  constexpr double kSplitUs = 0.07;
  constexpr double kHandoverUs = 0.23;  // Unless the next launch's blocks fit beside these.
  constexpr double kSumsUs = 0.0105;    // For each token of a warp.

  const int64_t tiles = stream_tiles(problem, design, tuning.rows);
  const int alone = resident_clusters(tuning.split, 1, target);
  const int64_t per_sm = ceil_div(tiles, alone);
  const int64_t room = target.limits_sms() ? 1 : resident_blocks(design, tuning, *target.device);
  const double warps = tuning.consumer_warps() / 4.0;  // On each scheduler.
  const auto turns =
      static_cast<double>(ceil_div(ceil_div(problem.k, kStageK), tuning.split * tuning.teams));
  double block_us = turns * stage_us(design, static_cast<double>(std::min(per_sm, room)) * warps);
  // Large clusters that nearly fill the card end up sharing SMs, if there is room for that.
  if (per_sm == 1 && room > 1 && tuning.split > 2 && 4 * tiles > 3 * int64_t{alone})
    block_us *= 1.31;
  const double compute_us =
      static_cast<double>(per_sm) * warps * (block_us + kSumsUs * design.tokens);
  // Each further tile of tokens finds the weights in L2.
  const double reads = 1 + 0.41 * static_cast<double>(ceil_div(problem.m, design.tokens) - 1);
  return kLaunchUs + with_weights_read(compute_us, reads, problem, *target.device) +
         kWaveUs * static_cast<double>(ceil_div(per_sm, room) - 1) +
         (tuning.split > 1 ? kSplitUs : 0) + (per_sm < room ? 0 : kHandoverUs);
}

// Adds the deepest ring for each number of blocks on an SM, but none deeper than a block's work.
void add_configs(const GemmProblem& problem, const StreamDesign& design, StreamTuning tuning,
                 const Target& target, std::vector<Config>& configs) {
  const int64_t k_blocks = ceil_div(problem.k, kStageK);
  if (tuning.split * tuning.teams > k_blocks) return;
  const int64_t tiles = stream_tiles(problem, design, tuning.rows);
  const auto work = static_cast<int>(
      std::clamp<int64_t>(ceil_div(k_blocks, tuning.split), kMinStages, kMaxSlots));
  int last_blocks = 0;
  for (tuning.stages = round_up(work, tuning.teams); tuning.stages >= kMinStages;
       tuning.stages -= tuning.teams) {
    const int blocks = resident_blocks(design, tuning, *target.device);
    if (std::exchange(last_blocks, blocks) == blocks) continue;
    if (tuning.split > 1 && tiles > resident_clusters(tuning.split, blocks, target)) continue;
    configs.push_back({.values = {tuning.rows, tuning.teams, tuning.split, tuning.stages},
                       .estimated_us = estimate_us(problem, design, tuning, target)});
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

KernelInfo describe(const StreamDesign& design) {
  return {
      .name = format("sm90_nvfp4_stream_%s_%dx%d", name_of(design.x), design.tokens, 2 * kSlab),
      .operation = kNvfp4Gemm,
      .formats = formats_of(design.x),
      .requirements = "rows of x and w contiguous and at multiples of 16 bytes; of scales, 4 bytes",
      .tags = "mma tma latency",
      .parameters = {"rows", "teams", "split", "stages"},
      .takes = support_of(design.x),
  };
}

}  // namespace

std::vector<Kernel<GemmProblem>> stream_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    const auto& values = config.values;
    return launch_stream(problem, index, {values[0], values[1], values[2], values[3]}, launch);
  };
  return kernels_of(kStreamDesigns, describe, configure, start);
}

}  // namespace ng::sm90::nvfp4
