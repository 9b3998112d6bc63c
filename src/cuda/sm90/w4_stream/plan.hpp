// The host's side of the 4-bit stream loop.
#pragma once

#include <vector>

#include "cuda/sm90/common/w4_planning.hpp"
#include "cuda/sm90/w4_stream/layout.hpp"

namespace ng::sm90::w4 {

std::vector<Kernel<GemmProblem>> stream_kernels();

StreamLayout layout_of(const GemmProblem& problem, const StreamDesign& design,
                       const StreamTuning& tuning);

Schedule schedule_of(const GemmProblem& problem, const StreamDesign& design,
                     const StreamTuning& tuning, const Target& target);

// `index` is that of one of kStreamDesigns.
Status launch_stream(const GemmProblem& problem, size_t index, const StreamTuning& tuning,
                     const Launch& launch);

}  // namespace ng::sm90::w4
