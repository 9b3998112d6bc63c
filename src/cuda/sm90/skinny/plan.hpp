// The host's side of the skinny kernel.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/skinny/layout.hpp"

namespace ng::sm90::skinny {

std::vector<Kernel<GemmProblem>> gemm_kernels();

// `design` indexes kDesigns.
Status launch_gemm(const GemmProblem& problem, size_t design, const Tuning& tuning,
                   const Launch& launch);

}  // namespace ng::sm90::skinny
