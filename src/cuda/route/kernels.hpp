// The choice of experts on every GPU from SM80 on. A CTA takes one token at a time.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/route_problem.hpp"

namespace ng::portable {

std::vector<Kernel<RouteProblem>> route_kernels();

inline constexpr int kMaxRouteThreads = 1024;

// Defined only in a build with CUDA. The configuration's one value is a CTA's threads.
Status launch_route(const RouteProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
