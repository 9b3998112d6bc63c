// What the plan cache and the log need to know of a QuantProblem.
#pragma once

#include <cinttypes>
#include <string>

#include "core/plan_key.hpp"
#include "core/quant_problem.hpp"
#include "core/status.hpp"

namespace ng {

inline void add_to_key(PlanKey& key, const QuantProblem& problem) {
  key.add(problem.groups, problem.rows, problem.cols, problem.values, problem.codes,
          problem.granularity, problem.block_shift, problem.rule);
}

inline std::string describe(const QuantProblem& problem) {
  return format("%" PRId64 " x %" PRId64 " x %" PRId64 " elements", problem.groups, problem.rows,
                problem.cols);
}

}  // namespace ng
