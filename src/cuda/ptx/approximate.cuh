// The special function unit's instructions, without the steps that CUDA's intrinsics add to each
// for subnormal values.
#pragma once

namespace ng::ptx {

__device__ __forceinline__ float ex2_approx(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace ng::ptx
