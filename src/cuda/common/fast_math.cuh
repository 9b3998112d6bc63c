// The device's side of core/activation.hpp.
#pragma once

#include "cuda/ptx/approximate.cuh"

namespace ng::cuda {

struct FastMath {
  __device__ static float times_sigmoid(float value, float of) {
    constexpr float kLog2E = 1.44269504F;
    return value * ptx::rcp_approx(1 + ptx::ex2_approx(of * -kLog2E));
  }
};

}  // namespace ng::cuda
