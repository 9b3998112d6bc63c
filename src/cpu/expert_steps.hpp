// The expert layer's sort, activation and weighted sum.
#pragma once

#include "core/experts_problem.hpp"

namespace ng::cpu {

ExpertSteps expert_steps();

}  // namespace ng::cpu
