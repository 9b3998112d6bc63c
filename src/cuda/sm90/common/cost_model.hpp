// An estimate of a launch's time, by which the planner ranks Hopper configurations.
#pragma once

#include "core/kernel.hpp"
#include "cuda/sm90/common/schedule.hpp"

namespace ng::sm90 {

// The token tiles of a group that has any.
double group_tiles(const GemmProblem& problem, const Variant& variant);

double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target);

double estimate_ragged_us(const GemmProblem& problem, int cluster_size, const Target& target);

}  // namespace ng::sm90
