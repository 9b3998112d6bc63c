// The GEMM kernels that run on every GPU from SM80 on.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::portable {

std::vector<Kernel<GemmProblem>> gemm_kernels();

}  // namespace ng::portable
