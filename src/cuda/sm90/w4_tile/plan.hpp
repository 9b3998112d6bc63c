// The host's side of the 4-bit tile loop.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/sm90/common/w4_planning.hpp"
#include "cuda/sm90/w4_tile/layout.hpp"

namespace ng::sm90::w4 {

std::vector<Kernel<GemmProblem>> tile_kernels();

// Groups may share their codes and not their scales, and then each has values of its own.
constexpr int64_t widened_layers(const GemmProblem& problem) {
  return std::max(layers_of(problem.x.codes, problem), layers_of(problem.x.scales, problem));
}

// Widened tokens follow the list of tiles in the scratch, and start on a line of the cache.
constexpr size_t widened_offset(const GemmProblem& problem, const Design& design) {
  return round_up(list_bytes(problem, design.shape.tokens), 128);
}

Schedule schedule_of(const GemmProblem& problem, const Design& design, const Tuning& tuning,
                     const Target& target);

// Writes `layers` matrices of NVFP4 tokens to `wide` as permuted FP16, in rows of whole stages.
Status widen_tokens(const GemmProblem& problem, int64_t layers, void* wide, const Launch& launch);

// `design` indexes kDesigns.
Status launch_gemm(const GemmProblem& problem, size_t design, const Tuning& tuning, bool swapped,
                   const Launch& launch);

}  // namespace ng::sm90::w4
