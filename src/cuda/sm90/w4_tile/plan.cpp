#include "cuda/sm90/w4_tile/plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/nvfp4_problem.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/occupancy.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/common/w4_planning.hpp"

namespace ng::sm90::nvfp4 {
namespace {

// The schedule counts K in bytes of weights.
GemmProblem in_bytes(GemmProblem problem) {
  problem.k /= 2;
  return problem;
}

int resident_blocks(const Design& design, const Tuning& tuning, const DeviceInfo& device) {
  return sm90::resident_blocks(shared_layout(design, tuning).total, 1, device);
}

// The clusters that may run at once.
int capacity(const Design& design, const Tuning& tuning, const Target& target) {
  return resident_clusters(tuning.split, resident_blocks(design, tuning, *target.device), target);
}

// Whether widening the weights, and not the tokens, is possible and less work.
bool may_swap(const GemmProblem& problem, const Design& design, const Target& target) {
  return design.can_swap() && !target.options.batch_invariant && has_staged_output(problem) &&
         !problem.epilogue.bias.present() && has_aligned_words(problem.x.scales) &&
         widened_layers(with_roles_swapped(problem)) * problem.n <
             widened_layers(problem) * problem.m;
}

size_t scratch_bytes(const GemmProblem& problem, const Design& design) {
  if (!design.packed()) return tile_list_bytes(problem, design.shape.tokens);
  const int64_t rows = widened_layers(problem) * problem.m;
  return widened_offset(problem, design) +
         2 * static_cast<size_t>(rows * round_up(problem.k, kStageK));
}

// The cycles that an SM spends on 16 of K. Widening hides behind the tensor cores if there are
// enough tokens, and a warpgroup's stalls behind the others' work.
double step_cycles(const Design& design) {
  const double widen = design.packed() ? 49 : 62;
  const double stall = design.packed() ? 20 : 42;
  const double warpgroup = blend(4, {design.shape.tokens / 2.0, widen});
  return design.shape.consumers * warpgroup + stall / design.shape.consumers;
}

// Fitted to an H200, on 18 shapes with 32 to 4096 tokens.
double estimate_us(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                   const Tiling& tiling, const Target& target) {
  constexpr double kCyclesPerUs = 1750;
  constexpr double kLaunchUs = 3;
  constexpr double kStoreCycles = 14.5;  // For each token of a tile.
  constexpr double kAddUs = 1.33e-4;     // For each sum of a split tile.
  constexpr double kWidenLaunchUs = 1.46;

  const auto turns =
      static_cast<double>(ceil_div(tiling.items(), capacity(design, tuning, target)));
  const auto tokens = static_cast<double>(std::min<int64_t>(problem.m, design.shape.tokens));
  const double steps = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split)) * kStageK / 16;
  const double compute_us =
      turns * (steps * step_cycles(design) + tokens * kStoreCycles) / kCyclesPerUs;
  const double elements =
      static_cast<double>(widened_layers(problem) * problem.m) * static_cast<double>(problem.k);
  const double widen_us = kWidenLaunchUs + traffic_us(elements * (2 + 9.0 / 16), *target.device);
  return kLaunchUs + with_weights_read(compute_us, 1, problem, *target.device) +
         (design.packed() ? widen_us : 0) + (tuning.split > 1 ? tokens * tuning.rows * kAddUs : 0);
}

// Adds the deepest ring that fits, but none deeper than a block's work.
void add_configs(const GemmProblem& problem, const Design& design, Tuning tuning, bool swapped,
                 const Target& target, std::vector<Config>& configs) {
  const Tiling tiling = tiling_of(in_bytes(problem), design.shape, tuning);
  if (tiling.items() > kMaxItems || tuning.split > tiling.k_blocks) return;
  const int64_t work = tuning.split > 1 ? ceil_div(tiling.k_blocks, tuning.split)
                                        : tiling.k_blocks * ceil_div(tiling.items(), target.sms());
  tuning.stages = static_cast<int>(std::clamp<int64_t>(work, kMinStages, kMaxSlots));
  while (tuning.stages > kMinStages && resident_blocks(design, tuning, *target.device) == 0)
    --tuning.stages;
  if (capacity(design, tuning, target) < (tuning.split > 1 ? tiling.items() : 1)) return;
  configs.push_back({.values = {tuning.split, tuning.stages, swapped ? 1 : 0},
                     .estimated_us = estimate_us(problem, design, tuning, tiling, target),
                     .scratch_bytes = scratch_bytes(problem, design),
                     .tile_tokens = design.shape.tokens});
}

void add_tunings(const GemmProblem& problem, const Design& design, bool swapped,
                 const Target& target, std::vector<Config>& configs) {
  const int rows = design.shape.rows;
  const int max_split = design.can_split() && !target.options.batch_invariant ? NG_MAX_CLUSTER : 1;
  for (int split = 1; split <= max_split; ++split) {
    add_configs(problem, design, {.rows = rows, .split = split}, swapped, target, configs);
  }
}

const char* configure(const GemmProblem& problem, const Design& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = operand_refusal(problem)) return reason;
  if (design.packed() &&
      problem.grouping.groups * problem.m > kMaxExtent / ceil_div(problem.k, kStageK)) {
    return "it counts the stages of x in 32 bits";
  }
  const size_t before = configs.size();
  add_tunings(problem, design, false, target, configs);
  if (may_swap(problem, design, target)) {
    add_tunings(with_roles_swapped(problem), design, true, target, configs);
  }
  return configs.size() > before ? nullptr : "none of its configurations fits the problem";
}

KernelInfo describe(const Design& design) {
  return {
      .name = format("sm90_nvfp4_tile_%s_%dx%d", name_of(design.x), design.shape.tokens,
                     design.shape.rows),
      .operation = kNvfp4Gemm,
      .formats = formats_of(design.x),
      .requirements =
          "rows of x and w contiguous and at multiples of 16 bytes; of w_scale, 4 bytes",
      .tags = "wgmma tma throughput",
      .parameters = {"split", "stages", "swapped"},
      .takes = support_of(design.x),
  };
}

}  // namespace

Schedule schedule_of(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                     const Target& target) {
  return make_schedule(in_bytes(problem), design.shape, tuning, capacity(design, tuning, target));
}

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    const Tuning tuning{
        .rows = kDesigns[index].shape.rows, .stages = config.values[1], .split = config.values[0]};
    return nvfp4::launch_gemm(problem, index, tuning, config.values[2] != 0, launch);
  };
  return kernels_of(kDesigns, describe, configure, start);
}

}  // namespace ng::sm90::nvfp4
