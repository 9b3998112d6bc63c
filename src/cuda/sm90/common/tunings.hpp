// The run-time configurations that are open to a variant.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/common/schedule.hpp"

namespace ng::sm90 {

// The clusters of this tuning that may run at once.
int cluster_capacity(const Variant& variant, const Tuning& tuning, const Target& target);

// Each one fits the device, and is worth considering for the problem.
std::vector<Tuning> tunings_for(const GemmProblem& problem, const Variant& variant,
                                const Target& target);

}  // namespace ng::sm90
