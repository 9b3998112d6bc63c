// The work that a GEMM for few tokens takes over from the kernels around it.
#pragma once

#include "core/plan_key.hpp"
#include "core/prologue_problem.hpp"

namespace ng {

// Only the host reads it.
struct Fusion {
  // If it has an x, the GEMM's own x is not in memory but is this step's result. The step may be a
  // quantiser alone. It has no `out`, and a `scale` only if that is given.
  PrologueProblem input;
  int split = 0;  // If not 0, the `Config::split` that keeps the bits of the separate kernels.
};

inline void add_to_key(PlanKey& key, const Fusion& fusion) {
  const PrologueProblem& input = fusion.input;
  const Norm& norm = input.norm;
  const auto is_vectors = [](const Matrix& matrix) {
    return !matrix.present() || has_aligned_rows(matrix, 16);
  };
  const bool in_place =
      norm.sum.present() && (norm.sum.data == input.x.data || norm.sum.data == norm.residual.data);
  key.add(input.x, fusion.split, input.scaling, input.activation.function,
          norm.weight.dtype << 8 | norm.sum.dtype, in_place,
          is_vectors(norm.weight) && is_vectors(norm.residual) && is_vectors(norm.sum));
}

}  // namespace ng
