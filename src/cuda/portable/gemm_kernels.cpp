#include "cuda/portable/gemm_kernels.hpp"

#include "cuda/portable/mma_gemm.hpp"

namespace ng::portable {

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  Kernel<GemmProblem> kernel;
  kernel.info = {.name = "portable_mma",
                 .operation = "fp8_block_gemm",
                 .formats = "e4m3 x e4m3, block scales",
                 .requirements = "none",
                 .tags = "portable batch_invariant",
                 .min_capability = 80,
                 .max_capability = kAnyLaterCapability,
                 .priority = kPortablePriority};
#ifdef NG_WITH_CUDA
  kernel.launch = launch_mma_gemm;
#endif
  return {kernel};
}

}  // namespace ng::portable
