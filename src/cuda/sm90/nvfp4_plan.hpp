// The host's side of the NVFP4 loop.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/nvfp4_layout.hpp"
#include "cuda/sm90/schedule.hpp"
#include "cuda/sm90/scratch.hpp"

namespace ng::sm90::nvfp4 {

std::vector<Kernel<GemmProblem>> gemm_kernels();

// Whether NVFP4 tokens go through the scratch, after the list of tiles.
constexpr bool widens_first(const GemmProblem& problem, const Design& design) {
  return problem.x.dtype == NG_UINT8 && !design.permutes();
}

Schedule schedule_of(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                     const Target& target);

// `design` indexes kDesigns.
Status launch_gemm(const GemmProblem& problem, size_t design, const Tuning& tuning,
                   const Launch& launch);

}  // namespace ng::sm90::nvfp4
