// The NVFP4 GEMM on the instruction itself. Only sm_120a and sm_121a have it.
#include "cuda/ptx/mma.cuh"
#include "cuda/sm120/gemm_kernels.hpp"
#include "cuda/sm120/nvfp4_gemm.cuh"

namespace ng::sm120 {
namespace {

struct Instruction {
  __device__ static void run(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                             uint32_t a_scales, uint32_t b_scales) {
    ptx::mma_m16n8k64_nvfp4(d, a, b0, b1, a_scales, b_scales);
  }
};

}  // namespace

Status launch_native(const GemmProblem& problem, const Config& config, const Launch& launch) {
  return launch_gemm<Instruction>(problem, config, launch);
}

}  // namespace ng::sm120
