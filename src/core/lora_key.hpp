// What the plan cache and the log need to know of a LoraProblem.
#pragma once

#include <string>

#include "core/lora_problem.hpp"
#include "core/plan_key.hpp"
#include "core/status.hpp"

namespace ng {

inline void add_to_key(PlanKey& key, const LoraProblem& problem) {
  const LoraBatch& batch = problem.batch;
  key.add(batch.tokens, batch.segments, batch.pool_slots, batch.permutation.present, problem.heads,
          problem.head_stride, problem.columns, problem.depth, problem.reads_chunks());
}

inline std::string describe(const LoraProblem& problem) {
  return format("%d tokens in %d segments and %d x %d x %d weights", problem.batch.tokens,
                problem.batch.segments, problem.heads, problem.columns, problem.depth);
}

}  // namespace ng
