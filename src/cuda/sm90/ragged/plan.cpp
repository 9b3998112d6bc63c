#include "cuda/sm90/ragged/plan.hpp"

#include <algorithm>

#include "cuda/sm90/common/gating.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90::ragged {
namespace {

constexpr std::array kDesigns{kVariant};

// One kernel serves both. They are listed apart so that the planner weighs a gather.
struct Gated {
  bool gathers;
};
constexpr std::array kGatedDesigns{Gated{false}, Gated{true}};

const char* operand_refusal(const GemmProblem& problem) {
  if (const char* reason = recipe_refusal(problem, kVariant.recipe())) return reason;
  return problem.w.row_offset == 0 ? nullptr
                                   : "the weight starts half-way into a scale block along N";
}

Config config_of(const GemmProblem& problem, int value, double estimated_us) {
  return {.values = {value},
          .estimated_us = estimated_us,
          .scratch_bytes = scratch_layout(problem, kVariant.tokens).total,
          .tile_tokens = kVariant.tokens};
}

const char* configure(const GemmProblem& problem, const Variant& variant, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = operand_refusal(problem)) return reason;
  if (!has_plain_output(problem)) {
    return "it only writes 16-bit rows of aligned 16-byte vectors, with no bias, alpha or addend";
  }
  const int blocks = resident_blocks(kSharedBytes, 1, *target.device);
  for (const int size : {1, 2}) {
    if (resident_clusters(size, blocks, target) == 0 || size > ceil_div(problem.n, variant.rows) ||
        max_items(problem, size) > kMaxItems) {
      continue;
    }
    configs.push_back(config_of(problem, size, estimate_ragged_us(problem, size, target)));
  }
  return nullptr;
}

KernelInfo describe(const Variant& variant) {
  return {
      .name = format("sm90_ragged_block_%dx%d", variant.tokens, variant.rows),
      .operation = "fp8_block_gemm",
      .formats = variant.recipe().formats,
      .requirements =
          "groups; a 16-bit output; rows of x, w and out contiguous and at multiples of 16 bytes",
      .tags = "wgmma tma throughput",
      .parameters = {"cluster_n"},
      .takes = {.x = {formats::kFp8Group},
                .w = {formats::kFp8Block},
                .groupings = {GroupLayout::kBatch, GroupLayout::kMasked, GroupLayout::kEnds,
                              GroupLayout::kRowIndices}},
  };
}

const char* gather_refusal(const GemmProblem& problem) {
  const Operand& x = problem.x;
  if (!problem.gather.present()) return "it is for tokens that are gathered";
  if (problem.gather.count > kMostGathered) return "it gathers from at most 32768 rows";
  if (problem.k % kStageRowBytes != 0) return "it gathers only a K that is a multiple of 128";
  const bool is_near = std::max(x.codes.row_stride, x.scales.row_stride) <= INT32_MAX;
  return is_near && !is_packed(x.scales) ? nullptr : "it gathers only FP32 scales, of near rows";
}

// The finishers take issue slots from the consumers, hold up a tile that is quicker than they are,
// and end after all else.
double gating_us(const GemmProblem& problem, int clusters, double loop_us) {
  constexpr double kExchangeUs = 0.4;
  constexpr double kExposed = 0.15;
  const auto rows = static_cast<double>(expected_rows(problem));
  const int64_t pairs = expected_groups(problem) * (problem.n / (2 * kPairedRows));
  const double all = finishing_us(problem.gating, rows) * static_cast<double>(pairs) / clusters;
  return std::max(kExposed * all, all - loop_us) + kExchangeUs +
         finishing_us(problem.gating, std::min(rows, 2.0 * kSlab));
}

const char* configure_gated(const GemmProblem& problem, const Gated& design, const Target& target,
                            std::vector<Config>& configs) {
  constexpr double kGatherCost = 1.03;
  if (const char* reason = gating_refusal(problem)) return reason;
  if (const char* reason = design.gathers ? gather_refusal(problem) : nullptr) return reason;
  if (const char* reason = operand_refusal(problem)) return reason;
  if (problem.epilogue.bias.present() || problem.epilogue.alpha != 1) {
    return "it takes no bias or alpha";
  }
  const int clusters =
      resident_clusters(2, resident_blocks(kSharedBytes, 1, *target.device), target);
  if (clusters == 0) return "it needs two SMs";
  if (max_items(problem, 2) > kMaxItems) return "the output has too many tiles";
  for (int multicast = 0; multicast < (design.gathers ? 1 : 2); ++multicast) {
    const double us =
        estimate_ragged_us(problem, 1 + multicast, target) * (design.gathers ? kGatherCost : 1);
    configs.push_back(config_of(problem, multicast, us + gating_us(problem, clusters, us)));
  }
  return nullptr;
}

KernelInfo describe_gated(const Gated& design) {
  KernelInfo info = describe(kVariant);
  info.name = format("sm90_gated_%s_block_%dx%d", design.gathers ? "gather" : "ragged",
                     kVariant.tokens, kVariant.rows);
  info.requirements = "an activation of BF16; N a multiple of 256; an expert layer with no bias";
  info.parameters = {"multicast"};
  info.takes.groupings = {GroupLayout::kEnds};
  info.takes.addend = false;
  info.takes.gatings = {Scaling::kGroup};
  info.takes.gather = design.gathers;
  return info;
}

}  // namespace

std::vector<Kernel<GemmProblem>> gated_kernels() {
  const auto start = [](const GemmProblem& problem, auto /*design*/, const auto& config,
                        const Launch& launch) {
    return launch_gated(problem, config.values[0] != 0, launch);
  };
  return kernels_of(kGatedDesigns, describe_gated, configure_gated, start);
}

int64_t max_items(const GemmProblem& problem, int cluster_size) {
  return max_token_tiles(problem, kVariant.tokens) *
         ceil_div(problem.n, kVariant.rows * cluster_size);
}

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, auto /*design*/, const auto& config,
                        const Launch& launch) {
    return launch_gemm(problem, config.values[0], launch);
  };
  return kernels_of(kDesigns, describe, configure, start);
}

}  // namespace ng::sm90::ragged
