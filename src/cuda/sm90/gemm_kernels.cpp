#include "cuda/sm90/common/plan.hpp"

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/planning.hpp"

namespace ng::sm90 {
namespace {

constexpr double kUnpackLaunchUs = 2;
constexpr double kUnpackUsPerByte = 2e-6;

// A tuning's fields in the order of the kernel's parameters.
auto parameter_fields(const Variant& variant) {
  using Fields = std::array<int Tuning::*, 4>;
  return variant.streams()
             ? Fields{&Tuning::rows, &Tuning::split, &Tuning::stages}
             : Fields{&Tuning::cluster_m, &Tuning::cluster_n, &Tuning::split, &Tuning::stages};
}

const char* configure(const GemmProblem& problem, const Variant& variant, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = recipe_refusal(problem, variant.recipe())) return reason;
  if (variant.recipe().reads_words && !has_scale_words(problem)) {
    return "it is for UE8M0 scales whose rows are whole words";
  }
  const GemmProblem loaded = as_loaded(problem, variant.recipe());
  // The GEMM waits for a copy of the weights' scales, which with one for each 32 of a row is large.
  const bool unpacks = variant.recipe().w == formats::kFp8Group32 && is_packed(loaded.w.scales);
  const ScratchLayout scratch = scratch_layout(loaded, variant.tokens);
  const double unpack_us =
      unpacks ? kUnpackLaunchUs + kUnpackUsPerByte * static_cast<double>(scratch.total) : 0;
  const auto fields = parameter_fields(variant);
  for (const Tuning& tuning : tunings_for(problem, variant, target)) {
    if (tiling_of(problem, variant, tuning).items() > kMaxItems) continue;
    Config config{.estimated_us = estimate_us(problem, variant, tuning, target) + unpack_us,
                  .scratch_bytes = scratch.total,
                  .tile_tokens = variant.tokens,
                  .split = tuning.split};
    for (size_t i = 0; i < fields.size() && fields[i] != nullptr; ++i) {
      config.values[i] = tuning.*fields[i];
    }
    configs.push_back(config);
  }
  return nullptr;
}

Tuning tuning_of(const Variant& variant, const Config& config) {
  const auto fields = parameter_fields(variant);
  Tuning tuning{.rows = variant.rows};
  for (size_t i = 0; i < fields.size() && fields[i] != nullptr; ++i) {
    tuning.*fields[i] = config.values[i];
  }
  return tuning;
}

KernelInfo describe(const Variant& variant) {
  const Recipe recipe = variant.recipe();
  return {
      .name = format("sm90_%s_%s_%dx%d", variant.streams() ? "stream" : "tile", recipe.name,
                     variant.tokens, variant.rows),
      .operation = pairing_of(recipe.w).operation,
      .formats = recipe.formats,
      .requirements = "rows of x and w contiguous and at multiples of 16 bytes",
      .tags = variant.streams() ? "wgmma tma latency" : "wgmma tma throughput",
      .parameters = variant.streams()
                        ? std::vector<const char*>{"rows", "split", "stages"}
                        : std::vector<const char*>{"cluster_m", "cluster_n", "split", "stages"},
      .takes = {{pairing_of(recipe.w).x}, {recipe.w}, every_grouping()},
  };
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, size_t index, const Config& config,
                        const Launch& launch) {
    return launch_gemm(problem, index, tuning_of(kVariants[index], config), launch);
  };
  return kernels_of(kVariants, describe, configure, start);
}

}  // namespace ng::sm90
