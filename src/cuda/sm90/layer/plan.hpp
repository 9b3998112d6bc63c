// The layer loop as the planner and the launcher see it.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"
#include "cuda/sm90/layer/layout.hpp"

namespace ng::sm90::layer {

std::vector<Kernel<GemmProblem>> gemm_kernels();

Kind kind_of(const GemmProblem& problem);
size_t tile_index(const GemmProblem& problem);  // In kTileTokens.

// A launch is impossible if it has no clusters.
struct Arrangement {
  Needs needs;
  Tiling tiling;
  Layout layout;
};

Arrangement arrange(const GemmProblem& problem, const Tuning& tuning, const Target& target);

// Defined only in a build with Hopper's code.
Status launch_gemm(const GemmProblem& problem, const Tuning& tuning, const Launch& launch);

}  // namespace ng::sm90::layer
