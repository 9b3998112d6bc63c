// The work that a GEMM for few tokens takes over from the kernels around it.
#pragma once

#include "core/experts_problem.hpp"
#include "core/plan_key.hpp"
#include "core/prologue_problem.hpp"

namespace ng {

inline constexpr int kMostFusedTokens = 16;

// Only the host reads it.
struct Fusion {
  // If it has an x, the GEMM's own x is not in memory but is this step's result. The step may be a
  // quantiser alone. It has no `out`, and a `scale` only if that is given.
  PrologueProblem input{};

  // Optional. The weights are then a stack of experts, which the GEMM picks by this layer's ids.
  // The first GEMM has a row of x for each token, and a row of output for each slot. The second has
  // a row of x for each slot, and `combines` its results into the layer's output.
  const ExpertsProblem* experts = nullptr;
  bool combines = false;
};

inline bool writes_over_input(const PrologueProblem& step) {
  const Norm& norm = step.norm;
  return norm.sum.present() &&
         (norm.sum.data == step.x.data || norm.sum.data == norm.residual.data);
}

inline void add_to_key(PlanKey& key, const Fusion& fusion) {
  const PrologueProblem& input = fusion.input;
  const Norm& norm = input.norm;
  const auto is_vectors = [](const Matrix& matrix) {
    return !matrix.present() || has_aligned_rows(matrix, 16);
  };
  key.add(input.x, input.scaling, input.activation.function,
          norm.weight.dtype << 8 | norm.sum.dtype, writes_over_input(input),
          is_vectors(norm.weight) && is_vectors(norm.residual) && is_vectors(norm.sum));
  if (const ExpertsProblem* experts = fusion.experts) {
    key.add(experts->tokens, experts->top_k, experts->experts, experts->known_ids, fusion.combines);
  }
}

}  // namespace ng
