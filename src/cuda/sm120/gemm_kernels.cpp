#include "cuda/sm120/gemm_kernels.hpp"

#include <algorithm>
#include <string_view>

#include "core/build.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/text.hpp"
#include "cuda/sm120/layout.hpp"

namespace ng::sm120 {
namespace {

// The bytes that the busiest SM pulls through the L2 cache, at a nominal rate. Every tile adds its
// steps of K in the same order, so the choice does not change the bits.
double estimate_us(const GemmProblem& problem, const Target& target, const Tile& tile) {
  constexpr double kBytesPerCycle = 24;
  const int64_t tiles =
      problem.grouping.groups * ceil_div(problem.m, tile.tokens) * ceil_div(problem.n, tile.cols);
  const int64_t rows = std::min<int64_t>(problem.m, tile.tokens) + tile.cols;
  const double bytes = static_cast<double>(ceil_div(tiles, target.sms()) * rows) *
                       static_cast<double>(problem.k) * 9 / 16;
  return 2 + bytes / (kBytesPerCycle * target.device->clock_mhz);
}

const char* configure(const GemmProblem& problem, const Target& target,
                      std::vector<Config>& configs) {
  if (!has_aligned_rows(problem.x.codes, 16) || !has_aligned_rows(problem.w.codes, 16)) {
    return "layout: rows of x and w should have a stride of 1, and start on multiples of 16 bytes";
  }
  if (!has_aligned_rows(problem.x.scales, 4) || !has_aligned_rows(problem.w.scales, 4)) {
    return "layout: scales, and each row of linear ones, should start on multiples of 4 bytes";
  }
  for (const Tile& tile : kTiles) {
    if (tile.shared_bytes() > target.device->shared_bytes_per_block) continue;
    configs.push_back({{tile.tokens}, estimate_us(problem, target, tile)});
  }
  return nullptr;
}

// Code for one of the two capabilities does not run on the other, whose portable kernels may exist.
const char* configure_native(const GemmProblem& problem, const Target& target,
                             std::vector<Config>& configs) {
  const std::vector<std::string_view> built = split(built_architectures(), " ");
  const auto has = [&](const char* name) { return std::ranges::count(built, name) > 0; };
  if (has("120a") != has("121a") && has("120a") != (target.device->capability == 120)) {
    return "this build does not hold its code for this compute capability";
  }
  return configure(problem, target, configs);
}

const char* unless_checked(const DeviceInfo& device) {
  return device.nvfp4_checked != 0 ? nullptr
                                   : "it has not passed its known-answer check on this device, "
                                     "which Python runs at the first eager call outside a capture";
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const KernelInfo info{.name = "sm120_nvfp4",
                        .operation = kNvfp4Gemm,
                        .formats = "nvfp4 x nvfp4",
                        .requirements = "rows aligned to 16 bytes; a passed known-answer check",
                        .tags = "batch_invariant",
                        .min_capability = 120,
                        .max_capability = 121,
                        .priority = kTunedPriority,
                        .parameters = {"tokens"},
                        .withheld = unless_checked,
                        .takes = {.x = {formats::kNvfp4},
                                  .w = {formats::kNvfp4},
                                  .groupings = {GroupLayout::kDense, GroupLayout::kBatch},
                                  .addend = false}};
  std::vector<Kernel<GemmProblem>> kernels{{info, configure_native, {}}};
#ifdef NG_WITH_SM120
  kernels[0].launch = launch_native;
#endif
#ifdef NG_WITH_SM120_MODEL
  KernelInfo model = info;
  model.name = "sm120_nvfp4_model";
  model.requirements = "rows aligned to 16 bytes; being forced";
  model.tags = "batch_invariant test_only";
  model.min_capability = 80;
  model.max_capability = kAnyLaterCapability;
  model.priority = kReferencePriority;
  model.withheld = [](const DeviceInfo& /*device*/) {
    return "it is a software model for tests, and runs only when it is forced";
  };
  kernels.push_back({model, configure, launch_model});
#endif
  return kernels;
}

}  // namespace ng::sm120
