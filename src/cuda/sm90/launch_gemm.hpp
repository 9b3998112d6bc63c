// Runs a problem on one of the Hopper loops.
#pragma once

#include "core/kernel.hpp"
#include "cuda/sm90/layout.hpp"

namespace ng::sm90 {

// `variant` indexes kVariants.
Status launch_gemm(const GemmProblem& problem, size_t variant, const Tuning& tuning,
                   const Launch& launch);

}  // namespace ng::sm90
