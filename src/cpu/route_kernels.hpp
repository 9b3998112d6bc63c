// The CPU's choice of experts.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/route_problem.hpp"

namespace ng::cpu {

std::vector<Kernel<RouteProblem>> route_kernels();

}  // namespace ng::cpu
