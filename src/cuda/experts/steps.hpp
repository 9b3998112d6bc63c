// The expert layer's routing, activation and weighted sum.
#pragma once

#include "core/experts_problem.hpp"

namespace ng::portable {

ExpertSteps expert_steps();

}  // namespace ng::portable
