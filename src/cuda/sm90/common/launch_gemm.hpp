// Runs a problem on one of the Hopper loops.
#pragma once

#include "core/kernel.hpp"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90 {

// Launches what must come before a loop, and points `problem` at the results: FP32 copies of packed
// scales, and a grouping's list of tiles. With `zeroes_rows` it also fills the rows of no group.
Status prepare_inputs(GemmProblem& problem, int tile_tokens, bool zeroes_rows,
                      const Launch& launch);

// `variant` indexes kVariants.
Status launch_gemm(const GemmProblem& problem, size_t variant, const Tuning& tuning,
                   const Launch& launch);

}  // namespace ng::sm90
