// The choice of experts on every GPU from SM80 on. A CTA takes one token at a time.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/route_problem.hpp"

namespace ng::portable {

std::vector<Kernel<RouteProblem>> route_kernels();

inline constexpr int kMaxRouteThreads = 1024;

constexpr int route_threads(const RouteProblem& problem, int experts_per_thread) {
  return round_up(ceil_div(problem.experts, experts_per_thread), 32);
}

// Defined only in a build with CUDA. The configuration's one value is a thread's experts.
Status launch_route(const RouteProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
