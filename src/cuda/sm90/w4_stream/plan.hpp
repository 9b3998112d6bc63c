// The host's side of the NVFP4 stream loop.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/w4_stream/layout.hpp"

namespace ng::sm90::nvfp4 {

std::vector<Kernel<GemmProblem>> stream_kernels();

constexpr int64_t stream_tiles(const GemmProblem& problem, const StreamDesign& design, int rows) {
  return problem.grouping.groups * ceil_div(problem.m, design.tokens) * ceil_div(problem.n, rows);
}

// `index` is that of one of kStreamDesigns.
Status launch_stream(const GemmProblem& problem, size_t index, const StreamTuning& tuning,
                     const Launch& launch);

}  // namespace ng::sm90::nvfp4
