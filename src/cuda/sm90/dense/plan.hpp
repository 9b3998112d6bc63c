// The host's side of the dense loop.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"
#include "cuda/sm90/dense/order.hpp"

namespace ng::sm90::dense {

std::vector<Kernel<GemmProblem>> gemm_kernels();
std::vector<Kernel<GemmProblem>> gated_kernels();

// The distance between the columns of x's scales, which TMA reads as the rows of a matrix.
constexpr int64_t scale_pitch(const GemmProblem& problem) {
  return problem.x_scale_cols() == 1 ? round_up(problem.m, 4) : problem.x.scales.col_stride;
}

// `design` indexes kDesigns.
Status launch_gemm(const GemmProblem& problem, size_t design, Cluster cluster,
                   const Launch& launch);

// `design` indexes kGatedDesigns. The blocks of a pair load their tokens once if `multicast`.
Status launch_gated(const GemmProblem& problem, size_t design, bool multicast,
                    const Launch& launch);

}  // namespace ng::sm90::dense
