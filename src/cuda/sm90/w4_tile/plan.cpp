#include "cuda/sm90/w4_tile/plan.hpp"

#include <algorithm>

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/w4_tile/costs.hpp"

namespace ng::sm90::w4 {
namespace {

// With FP8 tokens, a warpgroup's cycles for 16 of K are those of its instructions.
constexpr double kFp8DecodeCycles = 22;
constexpr double kFp8TokenCycles = 0.17;

int resident_blocks(const Design& design, const Tuning& tuning, const DeviceInfo& device) {
  return sm90::resident_blocks(shared_layout(design, tuning).total, 1, device);
}

// The clusters that may run at once.
int capacity(const Design& design, const Tuning& tuning, const Target& target) {
  return resident_clusters(tuning.split, resident_blocks(design, tuning, *target.device), target);
}

// Whether widening the weights, and not the tokens, is possible and less work.
bool may_swap(const GemmProblem& problem, const Design& design, const Target& target) {
  return design.can_swap() && !is_listed(problem) && !target.options.batch_invariant &&
         has_staged_output(problem) && !problem.epilogue.bias.present() &&
         has_aligned_words(problem.x.scales) &&
         widened_layers(with_roles_swapped(problem)) * problem.n <
             widened_layers(problem) * problem.m;
}

size_t scratch_bytes(const GemmProblem& problem, const Design& design) {
  if (!design.packed()) return list_bytes(problem, design.shape.tokens);
  const int64_t rows = widened_layers(problem) * problem.m;
  return widened_offset(problem, design) +
         2 * static_cast<size_t>(rows * round_up(problem.k, kStageK));
}

// The cycles that an SM spends on 16 of K. Decoding hides behind the tensor cores if there are
// enough tokens, and a warpgroup's stalls behind the others' work.
double step_cycles(const GemmProblem& problem, const Design& design) {
  const W4TileCosts& costs = kW4TileCosts;
  if (design.has_fp8_tokens()) {
    return design.shape.consumers * (kFp8DecodeCycles + kFp8TokenCycles * design.shape.tokens);
  }
  const double decode = design.packed() ? costs.packed_decode_cycles : costs.decode_cycles;
  const double stall = design.packed() ? costs.packed_stall_cycles : costs.stall_cycles;
  // Scaling a group's sums takes an instruction for each.
  const double scaling = design.folds_scale() ? 0
                                              : design.shape.tokens / 2.0 * kRunK /
                                                    std::min(problem.w.scale_k(), kStageK);
  const double warpgroup = blend(costs.step_blend, {design.shape.tokens / 2.0, decode + scaling});
  return design.shape.consumers * warpgroup + stall / design.shape.consumers;
}

double estimate_us(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                   const Tiling& tiling, const Target& target) {
  const W4TileCosts& costs = kW4TileCosts;
  const DeviceInfo& device = *target.device;
  const auto turns = static_cast<double>(
      ceil_div(expected_tiles(problem, design.shape), capacity(design, tuning, target)));
  const auto tokens =
      static_cast<double>(std::min<int64_t>(expected_rows(problem), design.shape.tokens));
  const auto steps = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split) * kStageRuns);
  const double compute_us = turns *
                            (steps * step_cycles(problem, design) + tokens * costs.store_cycles) /
                            costs.cycles_per_us;
  double total =
      costs.launch +
      blend(costs.blend, {compute_us, weights_us(problem, device) / costs.memory_efficiency});
  if (design.packed()) {
    const double pass_us = traffic_us(widened_layers(problem) * problem.m,
                                      2 + bytes_with_scale(problem.x), problem, device);
    total += costs.widen_launch + pass_us / costs.memory_efficiency;
  }
  return total + (tuning.split > 1 ? tokens * tuning.rows * costs.split_per_output : 0);
}

// Adds the deepest ring that fits, but none deeper than a block's work.
void add_configs(const GemmProblem& problem, const Design& design, Tuning tuning, bool swapped,
                 const Target& target, std::vector<Config>& configs) {
  const Tiling tiling = tiling_of(problem, design.shape, tuning);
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

const char* configure(const GemmProblem& problem, const Design& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = operand_refusal(problem)) return reason;
  if (design.packed() &&
      widened_layers(problem) * problem.m > kMaxExtent / ceil_div(problem.k, kStageK)) {
    return "it counts the stages of x in 32 bits";
  }
  if (design.has_fp8_tokens() && problem.x.scales.dtype != NG_FLOAT32) {
    return "layout: the scales of x must be FP32";
  }
  const int rows = design.shape.rows;
  const int max_split = design.can_split() && !target.options.batch_invariant ? NG_MAX_CLUSTER : 1;
  for (int split = 1; split <= max_split; ++split) {
    add_configs(problem, design, {.rows = rows, .split = split}, false, target, configs);
  }
  if (may_swap(problem, design, target)) {
    add_configs(with_roles_swapped(problem), design, {.rows = rows}, true, target, configs);
  }
  return nullptr;
}

KernelInfo describe_tile(const Design& design) {
  KernelInfo info = describe("tile", design, design.shape.tokens, design.shape.rows);
  info.requirements =
      "rows of x and w contiguous and at multiples of 16 bytes; of w_scale, 4 bytes";
  info.tags = "wgmma tma throughput";
  info.parameters = {"split", "stages", "swapped"};
  return info;
}

}  // namespace

Schedule schedule_of(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                     const Target& target) {
  return make_schedule(problem, design.shape, tuning, capacity(design, tuning, target));
}

std::vector<Kernel<GemmProblem>> tile_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    const Tuning tuning{
        .rows = kDesigns[index].shape.rows, .stages = config.values[1], .split = config.values[0]};
    return w4::launch_gemm(problem, index, tuning, config.values[2] != 0, launch);
  };
  return kernels_of(kDesigns, describe_tile, configure, start);
}

}  // namespace ng::sm90::w4
