// The GEMM kernels that run on the CPU.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::cpu {

std::vector<Kernel<GemmProblem>> gemm_kernels();

}  // namespace ng::cpu
