// The NVFP4 GEMM of SM120 with warp shuffles in place of its instruction, so that tests on other
// GPUs can check its indexing and its pipeline. It says nothing of the hardware's rounding or
// speed.
#include "cuda/sm120/gemm_kernels.hpp"
#include "cuda/sm120/nvfp4_gemm.cuh"

namespace ng::sm120 {
namespace {

// What the instruction adds to one element. `a` is the two registers of the row's half of the
// fragment, and scales are read only from the lanes that the instruction selects.
__device__ __noinline__ float element_sum(uint2 a, uint2 b, uint32_t a_scales, uint32_t b_scales,
                                          int lower, int right) {
  constexpr uint32_t kWarp = 0xFFFFFFFF;
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int a_lanes = lane / 4 * 4;
  const int b_lanes = (2 * (lane % 4) + right) * 4;
  a_scales = __shfl_sync(kWarp, a_scales, a_lanes + lower);
  b_scales = __shfl_sync(kWarp, b_scales, b_lanes);
  float sum = 0;
#pragma unroll 1
  for (int word = 0; word < 8; ++word) {
    const uint32_t a_codes = __shfl_sync(kWarp, word < 4 ? a.x : a.y, a_lanes + word % 4);
    const uint32_t b_codes = __shfl_sync(kWarp, word < 4 ? b.x : b.y, b_lanes + word % 4);
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 32; i += 4)
      dot += e2m1_to_float(a_codes >> i) * e2m1_to_float(b_codes >> i);
    const int shift = word / 2 * 8;
    sum += dot * e4m3_to_float(static_cast<uint8_t>(a_scales >> shift)) *
           e4m3_to_float(static_cast<uint8_t>(b_scales >> shift));
  }
  return sum;
}

struct Model {
  __device__ static void run(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                             uint32_t a_scales, uint32_t b_scales) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      d[j] += element_sum({a[j / 2], a[j / 2 + 2]}, {b0, b1}, a_scales, b_scales, j / 2, j % 2);
    }
  }
};

}  // namespace

Status launch_model(const GemmProblem& problem, const Config& config, const Launch& launch) {
  return launch_gemm<Model>(problem, config, launch);
}

}  // namespace ng::sm120
