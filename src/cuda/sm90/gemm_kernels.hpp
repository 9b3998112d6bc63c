// The Hopper loops' entries in the registry.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::sm90 {

std::vector<Kernel<GemmProblem>> gemm_kernels();

}  // namespace ng::sm90
