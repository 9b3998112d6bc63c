// What the planners of all the Hopper kernels share.
#pragma once

#include <cmath>
#include <initializer_list>
#include <vector>

#include "core/kernel.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/variants.hpp"

namespace ng::sm90 {

// The time under several bounds that overlap, but not wholly: two near ones cost more than either.
inline double blend(double exponent, std::initializer_list<double> bounds) {
  double sum = 0;
  for (const double bound : bounds) sum += std::pow(bound, exponent);
  return std::pow(sum, 1 / exponent);
}

// For operands whose rows have so many stored elements.
inline const char* row_refusal(const GemmProblem& problem, int64_t x_cols, int64_t w_cols) {
  if (!suits_tma(problem.x.codes, x_cols)) {
    return "layout: the rows of x must be contiguous, and start at multiples of 16 bytes";
  }
  if (!suits_tma(problem.w.codes, w_cols)) {
    return "layout: the rows of w must be contiguous, and start at multiples of 16 bytes";
  }
  return nullptr;
}

inline const char* recipe_refusal(const GemmProblem& problem, const Recipe& recipe) {
  if (recipe.fast_accumulation && !problem.fast_accumulation) return "it accumulates the fast way";
  if ((problem.w.k_offset != 0) != (recipe.parts == 2)) {
    return recipe.parts == 2 ? "it is for weights that start half-way into a scale block along K"
                             : "the weight starts half-way into a scale block along K";
  }
  if (problem.k == 0) return "K is 0";
  return row_refusal(problem, problem.k, problem.k);
}

// A tuned kernel for each of `designs`, a table in static storage. `launch` takes a design's index,
// and is left out of a build without Hopper's code.
template <class Designs, class Describe, class Configure, class Start>
std::vector<Kernel<GemmProblem>> kernels_of(const Designs& designs, Describe describe,
                                            Configure configure, [[maybe_unused]] Start launch) {
  std::vector<Kernel<GemmProblem>> kernels(designs.size());
  for (size_t index = 0; index < designs.size(); ++index) {
    Kernel<GemmProblem>& kernel = kernels[index];
    kernel.info = describe(designs[index]);
    kernel.info.min_capability = 90;
    kernel.info.max_capability = 90;
    kernel.info.priority = kTunedPriority;
    kernel.configure = [configure, design = &designs[index]](const GemmProblem& problem,
                                                             const Target& target,
                                                             std::vector<Config>& configs) {
      return configure(problem, *design, target, configs);
    };
#ifdef NG_WITH_SM90
    kernel.launch = [launch, index](const GemmProblem& problem, const Config& config,
                                    const Launch& where) {
      return launch(problem, index, config, where);
    };
#endif
  }
  return kernels;
}

}  // namespace ng::sm90
