#include "cuda/sm90/nvfp4_plan.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/nvfp4_problem.hpp"
#include "cuda/sm90/limits.hpp"
#include "cuda/sm90/occupancy.hpp"

namespace ng::sm90::nvfp4 {
namespace {

// The schedule counts K in bytes of weights.
GemmProblem in_bytes(GemmProblem problem) {
  problem.k /= 2;
  return problem;
}

int resident_blocks(const Design& design, const Tuning& tuning, const DeviceInfo& device) {
  return sm90::resident_blocks(shared_layout(design, tuning).total, design.blocks_per_sm(), device);
}

// The clusters that may run at once.
int capacity(const Design& design, const Tuning& tuning, const Target& target) {
  return resident_clusters(tuning.split, resident_blocks(design, tuning, *target.device), target);
}

bool has_aligned_words(const GemmProblem& problem) {
  const Matrix& scales = problem.w_scale;
  return is_aligned(scales.data, 4) && scales.row_stride % 4 == 0 && scales.group_stride % 4 == 0;
}

const char* refusal(const GemmProblem& problem, const Design& design, const Target& target) {
  const bool packed = problem.x.dtype == NG_UINT8;
  if (packed ? !design.takes_packed() : problem.x.dtype != design.operand()) {
    return "it is for activations of another type";
  }
  if (design.permutes() && target.options.batch_invariant) {
    return "it adds in another order than the kernels for many tokens";
  }
  if (problem.k == 0) return "K is 0";
  if (!suits_tma(problem.x, packed ? problem.k / 2 : problem.k)) {
    return "layout: the rows of x must be contiguous, and start at multiples of 16 bytes";
  }
  if (!suits_tma(problem.w, problem.k / 2)) {
    return "layout: the rows of w must be contiguous, and start at multiples of 16 bytes";
  }
  if (!has_aligned_words(problem)) {
    return "layout: w_scale and its rows must start at multiples of 4 bytes";
  }
  if (widens_first(problem, design) &&
      problem.grouping.groups * problem.m > kMaxExtent / ceil_div(problem.k, kStageK)) {
    return "it counts the runs of x in 32 bits";
  }
  return nullptr;
}

size_t widened_bytes(const GemmProblem& problem, const Design& design) {
  if (!widens_first(problem, design)) return 0;
  return 2 * static_cast<size_t>(problem.grouping.groups * problem.m * problem.k);
}

// The cycles that an SM spends on one stage of each of `blocks` blocks.
double stage_cycles(const GemmProblem& problem, const Design& design, double blocks) {
  constexpr double kSteps = kStageK / 16.0;
  constexpr double kStallCycles = 200;  // Of one warp, which others can fill.
  // Instructions for each step, counted in the machine code.
  const double permuted_step = design.operand() == NG_BFLOAT16 ? 26 : 22.5;
  const double issue = kSteps * (design.permutes() ? permuted_step : 35);
  const double warpgroup = std::max(issue, kSteps * design.shape.tokens / 2 + issue / 8);
  const double feed = design.permutes() && problem.x.dtype == NG_UINT8 ? 130 : 50;
  const double warpgroups = blocks * design.shape.consumers;
  return warpgroups * warpgroup + blocks * feed + kStallCycles / warpgroups;
}

double estimate_us(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                   const Tiling& tiling, const Target& target) {
  constexpr double kCyclesPerUs = 1700;
  const auto items = static_cast<double>(tiling.items());
  const double clusters = std::min<double>(items, capacity(design, tuning, target));
  const int alone = resident_clusters(tuning.split, 1, target);
  const double sharing = std::ceil(clusters / alone);
  const double turns = std::ceil(items / alone) / sharing;
  const double tile =
      static_cast<double>(std::min<int64_t>(problem.m, design.shape.tokens)) * tuning.rows;
  const auto stages = static_cast<double>(ceil_div(tiling.k_blocks, tuning.split));
  const double compute =
      turns * (stages * stage_cycles(problem, design, sharing) + tile / 32 + 200) / kCyclesPerUs;

  const double bytes_per_us = target.device->memory_gb_per_s * 900.0;
  const auto elements = [&](const Matrix& matrix, int64_t rows) {
    return static_cast<double>(layers_of(matrix, problem) * rows) * static_cast<double>(problem.k);
  };
  const double memory = elements(problem.w, problem.n) * 9 / 16 / bytes_per_us;
  const double widen = widens_first(problem, design)
                           ? 1.5 + elements(problem.x, problem.m) * 2.56 / bytes_per_us
                           : 0;
  const double reduce = tuning.split > 1 ? 0.4 + tile / 10000 : 0;
  // The next launch's blocks start early where they fit beside these.
  const double handover = sharing < resident_blocks(design, tuning, *target.device) ? 0 : 0.4;
  return 2 + std::pow(std::pow(compute, 4) + std::pow(memory, 4), 0.25) + widen + reduce + handover;
}

const char* configure(const GemmProblem& problem, const Design& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = refusal(problem, design, target)) return reason;
  Tuning tuning{.rows = design.shape.rows};
  const Tiling tiling = tiling_of(in_bytes(problem), design.shape, tuning);
  if (tiling.items() > kMaxItems) return "it counts its tiles in 32 bits";
  const int64_t max_split = target.options.batch_invariant || !design.can_split()
                                ? 1
                                : std::min<int64_t>(NG_MAX_CLUSTER, tiling.k_blocks);
  const size_t scratch =
      tile_list_bytes(problem, design.shape.tokens) + widened_bytes(problem, design);
  const size_t before = configs.size();
  for (tuning.split = 1; tuning.split <= max_split; ++tuning.split) {
    // The deepest ring for each number of blocks on an SM, but none deeper than a block's work.
    const int64_t work = tuning.split > 1
                             ? ceil_div(tiling.k_blocks, tuning.split)
                             : tiling.k_blocks * ceil_div(tiling.items(), target.sms());
    int last_blocks = 0;
    for (tuning.stages = static_cast<int>(std::clamp<int64_t>(work, kMinStages, kMaxSlots));
         tuning.stages >= kMinStages; --tuning.stages) {
      const int blocks = resident_blocks(design, tuning, *target.device);
      if (std::exchange(last_blocks, blocks) == blocks) continue;
      if (tuning.split > 1 && tiling.items() > capacity(design, tuning, target)) continue;
      configs.push_back({.values = {tuning.split, tuning.stages},
                         .estimated_us = estimate_us(problem, design, tuning, tiling, target),
                         .scratch_bytes = scratch,
                         .tile_tokens = design.shape.tokens});
    }
  }
  return configs.size() > before ? nullptr : "none of its configurations fits the problem";
}

const char* formats_of(const Design& design) {
  if (design.operand() == NG_BFLOAT16) {
    return design.takes_packed() ? "NVFP4 w; NVFP4 or BF16 x" : "NVFP4 w; BF16 x";
  }
  return design.takes_packed() ? "NVFP4 w; NVFP4 or FP16 x" : "NVFP4 w; FP16 x";
}

KernelInfo describe(const Design& design) {
  return {
      .name = format("sm90_nvfp4_%s_%s_%dx%d", design.permutes() ? "permuted" : "direct",
                     design.shape.recipe().name, design.shape.tokens, design.shape.rows),
      .operation = kNvfp4Gemm,
      .formats = formats_of(design),
      .requirements =
          "rows of x and w contiguous and at multiples of 16 bytes; of w_scale, 4 bytes",
      .tags = design.shape.tokens <= kSlab ? "wgmma tma latency" : "wgmma tma throughput",
      .min_capability = 90,
      .max_capability = 90,
      .priority = kTunedPriority,
      .parameters = {"split", "stages"},
  };
}

}  // namespace

Schedule schedule_of(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                     const Target& target) {
  return make_schedule(in_bytes(problem), design.shape, tuning, capacity(design, tuning, target));
}

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  std::vector<Kernel<GemmProblem>> kernels(kDesigns.size());
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    kernels[index].info = describe(kDesigns[index]);
    kernels[index].configure = [index](const GemmProblem& problem, const Target& target,
                                       std::vector<Config>& configs) {
      return configure(problem, kDesigns[index], target, configs);
    };
#ifdef NG_WITH_SM90
    kernels[index].launch = [index](const GemmProblem& problem, const Config& config,
                                    const Launch& launch) {
      const Tuning tuning{.rows = kDesigns[index].shape.rows,
                          .stages = config.values[1],
                          .split = config.values[0]};
      return nvfp4::launch_gemm(problem, index, tuning, launch);
    };
#endif
  }
  return kernels;
}

}  // namespace ng::sm90::nvfp4
