#include "cuda/portable/gemm_kernels.hpp"

#include "core/grouping.hpp"
#include "cuda/portable/mma_layout.hpp"
#include "cuda/portable/pipelined_plan.hpp"

namespace ng::portable {
namespace {

Kernel<GemmProblem> any_layout_kernel() {
  Kernel<GemmProblem> kernel;
  kernel.info = {.name = "portable_mma",
                 .operation = kEveryGemm,
                 .formats = "all",
                 .requirements = "none",
                 .tags = "portable batch_invariant",
                 .min_capability = 80,
                 .max_capability = kAnyLaterCapability,
                 .priority = kPortablePriority,
                 .takes = {every_format(), every_format(), every_grouping()}};
  kernel.configure = [](const GemmProblem& problem, const Target&, std::vector<Config>& configs) {
    configs.push_back({.scratch_bytes = tile_list_bytes(problem, kTile), .tile_tokens = kTile});
    return static_cast<const char*>(nullptr);
  };
#ifdef NG_WITH_CUDA
  kernel.launch = launch_mma_gemm;
#endif
  return kernel;
}

// The tensor cores of these GPUs take FP8 through other instructions only, so their compiler turns
// the FP8 mma.sync into conversions and FP16 products. So does Hopper's, where the form is tested.
const char* emulates_fp8(const DeviceInfo& device) {
  return device.capability >= 100 && device.capability < 120
             ? "this GPU only emulates the FP8 mma.sync, so the kernel runs only when forced"
             : nullptr;
}

Kernel<GemmProblem> pipelined_kernel(Form form, const std::string& architectures) {
  const bool fp8 = form == Form::kSm89;
  std::vector<Format> taken{formats::kFp8Row, formats::kFp8Group, formats::kFp8Block};
  if (!fp8)
    taken.insert(taken.end(),
                 {formats::kBf16, formats::kF16, formats::kNvfp4, formats::kMxfp4, formats::kInt4});
  Kernel<GemmProblem> kernel;
  // Each kernel has its own bits and its own priority, so no change of M moves a call to another.
  kernel.info = {
      .name = fp8 ? "portable_sm89" : "portable_sm80",
      .operation = fp8 ? "fp8_block_gemm fp8_scaled_gemm" : kEveryGemm,
      .formats = fp8 ? "e4m3, with scales per row or 128 of K"
                     : "bf16, f16, nvfp4, mxfp4, int4, and e4m3 with scales per row or 128 of K",
      .requirements = "rows of x and w contiguous and at multiples of 16 bytes",
      .tags = "portable cp.async mma.sync",
      .min_capability = fp8 ? 89 : 80,
      .max_capability = kAnyLaterCapability,
      .priority = kPortablePriority + (fp8 ? 2 : 1),
      .parameters = {"tokens", "rows", "split", "stages", "ways", "balanced"},
      .withheld = fp8 ? emulates_fp8 : nullptr,
      .takes = {taken, taken, every_grouping()}};
  kernel.configure = [=, needed = kernel.info.min_capability](const GemmProblem& problem,
                                                              const Target& target,
                                                              std::vector<Config>& configs) {
    // A GPU for which the build has nothing is one that is only described.
    const int code = serving_architecture(architectures, target.device->capability);
    if (code != 0 && code < needed) return "this build's code for this GPU lacks the FP8 mma.sync";
    return configure_pipelined(problem, form, target, configs);
  };
#ifdef NG_WITH_CUDA
  kernel.launch = [form](const GemmProblem& problem, const Config& config, const Launch& launch) {
    return launch_pipelined_gemm(problem, tuning_of(problem, form, config), launch);
  };
#endif
  return kernel;
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels(const std::string& architectures) {
  return {pipelined_kernel(Form::kSm89, architectures),
          pipelined_kernel(Form::kSm80, architectures), any_layout_kernel()};
}

}  // namespace ng::portable
