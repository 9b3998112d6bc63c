// The portable GEMM's entry point, which only builds with CUDA define.
#pragma once

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::portable {

// For operands of any format, strides and alignment.
Status launch_mma_gemm(const GemmProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
