#include "cuda/sm90/ragged/plan.hpp"

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90::ragged {
namespace {

constexpr std::array kDesigns{kVariant};

const char* configure(const GemmProblem& problem, const Variant& variant, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = recipe_refusal(problem, variant.recipe())) return reason;
  if (problem.w.row_offset != 0) return "the weight starts half-way into a scale block along N";
  if (!has_plain_output(problem)) {
    return "it only writes 16-bit rows of aligned 16-byte vectors, with no bias, alpha or addend";
  }
  const int blocks = resident_blocks(kSharedBytes, 1, *target.device);
  for (const int size : {1, 2}) {
    if (resident_clusters(size, blocks, target) == 0 || size > ceil_div(problem.n, variant.rows) ||
        max_items(problem, size) > kMaxItems) {
      continue;
    }
    configs.push_back({.values = {size},
                       .estimated_us = estimate_ragged_us(problem, size, target),
                       .scratch_bytes = scratch_layout(problem, variant.tokens).total,
                       .tile_tokens = variant.tokens});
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

}  // namespace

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
