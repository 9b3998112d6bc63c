#include "cuda/portable/gemm_kernels.hpp"

#include "core/grouping.hpp"
#include "cuda/portable/mma_gemm.hpp"
#include "cuda/portable/mma_layout.hpp"

namespace ng::portable {
namespace {

constexpr const char* kEveryOperation = "fp8_block_gemm fp8_scaled_gemm gemm nvfp4_gemm";
constexpr const char* kEveryFormat = "e4m3, bf16, f16 and nvfp4, with any scales";

Kernel<GemmProblem> any_layout_kernel() {
  Kernel<GemmProblem> kernel;
  kernel.info = {.name = "portable_mma",
                 .operation = kEveryOperation,
                 .formats = kEveryFormat,
                 .requirements = "none",
                 .tags = "portable batch_invariant",
                 .min_capability = 80,
                 .max_capability = kAnyLaterCapability,
                 .priority = kPortablePriority};
  kernel.configure = [](const GemmProblem& problem, const Target&, std::vector<Config>& configs) {
    configs.push_back({.scratch_bytes = tile_list_bytes(problem, kTile), .tile_tokens = kTile});
    return static_cast<const char*>(nullptr);
  };
#ifdef NG_WITH_CUDA
  kernel.launch = launch_mma_gemm;
#endif
  return kernel;
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() { return {any_layout_kernel()}; }

}  // namespace ng::portable
