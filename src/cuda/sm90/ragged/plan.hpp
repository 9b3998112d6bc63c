// The host's side of the ragged loop.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::sm90::ragged {

std::vector<Kernel<GemmProblem>> gemm_kernels();
std::vector<Kernel<GemmProblem>> gated_kernels();

// An upper bound on the items of a problem (order.hpp).
int64_t max_items(const GemmProblem& problem, int cluster_size);

Status launch_gemm(const GemmProblem& problem, int cluster_size, const Launch& launch);

// In clusters of two, whose blocks load their tokens once if `multicast`.
Status launch_gated(const GemmProblem& problem, bool multicast, const Launch& launch);

}  // namespace ng::sm90::ragged
