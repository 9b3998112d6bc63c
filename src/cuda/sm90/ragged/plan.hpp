// The host's side of the ragged loop.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::sm90::ragged {

std::vector<Kernel<GemmProblem>> gemm_kernels();

// An upper bound on the items of a problem (order.hpp).
int64_t max_items(const GemmProblem& problem, int cluster_size);

Status launch_gemm(const GemmProblem& problem, int cluster_size, const Launch& launch);

}  // namespace ng::sm90::ragged
