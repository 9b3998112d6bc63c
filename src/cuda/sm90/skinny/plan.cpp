#include "cuda/sm90/skinny/plan.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/skinny/costs.hpp"

namespace ng::sm90::skinny {
namespace {

constexpr int kMostBlocksPerSm = 4;  // By their registers.

// A launch is bound by its busiest SM, by a warp's chain of chunks, or by memory.
double estimate_us(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                   const Target& target) {
  const Layout layout = layout_of(problem, design, tuning);
  const DeviceInfo& device = *target.device;
  const auto m = static_cast<double>(problem.m);
  const auto tiles = static_cast<double>(ceil_div(problem.n, tuning.rows));
  const double alone = resident_clusters(tuning.split, 1, target);
  const double waves = std::ceil(tiles / alone);
  const double resident = resident_blocks(layout.total, kMostBlocksPerSm, device);

  const double block_bytes = (tuning.rows + m) * layout.rank_chunks * kChunkBytes;
  const double sm = waves * (kSkinnyCosts.block + block_bytes * kSkinnyCosts.sm_per_byte);
  const double chain = std::ceil(waves / resident) * ceil_div(layout.rank_chunks, kWarps) *
                       (design.rows + design.tokens) * kSkinnyCosts.turn_per_row;
  const double idle = waves > 1 ? 1 - tiles / (waves * alone) : 0;
  const double bytes_per_us = device.memory_gb_per_s * 1e3 * kSkinnyCosts.memory_efficiency;
  const double memory = static_cast<double>(problem.n + problem.m) * 2 *
                        static_cast<double>(problem.k) / bytes_per_us *
                        (1 + idle * kSkinnyCosts.idle_cost);
  const double body = blend(kSkinnyCosts.blend, {sm, chain, memory});

  double ends =
      kSkinnyCosts.launch + m * design.rows * kSkinnyCosts.per_output +
      std::min(tiles * tuning.split, 2.0 * device.sm_count) * kSkinnyCosts.launch_per_block;
  if (2 * waves > resident) ends += kSkinnyCosts.crowded_launch;
  if (tuning.split > 1) ends += kSkinnyCosts.split;
  return body + ends;
}

const char* refusal(const GemmProblem& problem, const Design& design, const Target& target) {
  if (problem.m > design.tokens) return "it is for fewer tokens";
  if (target.options.batch_invariant) return "it splits K, which batch-invariant mode forbids";
  if (problem.epilogue.alpha != 1) return "it takes no alpha";
  if (problem.k == 0 || problem.k * 2 % kPieceBytes != 0) return "K is 0, or no multiple of 8";
  return row_refusal(problem, problem.k, problem.k);
}

const char* configure(const GemmProblem& problem, const Design& design, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = refusal(problem, design, target)) return reason;
  const int64_t most_blocks = target.limits_sms() ? target.sms() : kMaxItems;
  for (int split = 1; split <= NG_MAX_CLUSTER; ++split) {
    const Layout layout = layout_of(problem, design, {design.rows, split});
    const int clusters = resident_clusters(split, 1, target);
    if (clusters == 0 || (split - 1) * layout.rank_chunks >= layout.chunks) continue;
    if (resident_blocks(layout.total, 1, *target.device) == 0) continue;
    // Full tiles, or the lowest that need no more waves.
    const int64_t waves = ceil_div(ceil_div(problem.n, design.rows), clusters);
    const auto level = static_cast<int>(ceil_div(problem.n, waves * clusters));
    for (const int rows : std::set{level, design.rows}) {
      if (ceil_div(problem.n, rows) * split > most_blocks) continue;
      configs.push_back({.values = {rows, split},
                         .estimated_us = estimate_us(problem, design, {rows, split}, target)});
    }
  }
  return configs.empty() ? "it may not launch a block for each tile of weight rows" : nullptr;
}

KernelInfo describe(const Design& design) {
  const bool bf16 = design.operand == NG_BFLOAT16;
  const Format taken = bf16 ? formats::kBf16 : formats::kF16;
  return {
      .name = format("sm90_skinny_%s_%dx%d", bf16 ? "bf16" : "fp16", design.tokens, design.rows),
      .operation = kPlainGemm,
      .formats = format_name(taken),
      .requirements =
          "one tile of tokens; K a multiple of 8; rows of x and w contiguous and at multiples of "
          "16 bytes",
      .tags = "mma.sync cp.async latency",
      .parameters = {"rows", "split"},
      .takes = {.x = {taken}, .w = {taken}, .addend = false},
  };
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    return launch_gemm(problem, index, {config.values[0], config.values[1]}, launch);
  };
  return kernels_of(kDesigns, describe, configure, start);
}

}  // namespace ng::sm90::skinny
