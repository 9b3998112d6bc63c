// The NVFP4 GEMM on the block-scaled instruction of SM120 and SM121.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::sm120 {

std::vector<Kernel<GemmProblem>> gemm_kernels();

Status launch_native(const GemmProblem& problem, const Config& config, const Launch& launch);

// The same kernel with software in place of the instruction, in a build for tests.
Status launch_model(const GemmProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::sm120
