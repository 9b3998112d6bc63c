// The step before a GEMM: a norm or an activation of each row, whose result may be quantised.
#pragma once

#include <cinttypes>
#include <cstdint>
#include <string>

#include "core/activation.hpp"
#include "core/gating.hpp"
#include "core/matrix.hpp"
#include "core/plan_key.hpp"
#include "core/status.hpp"

namespace ng {

inline constexpr const char* kRmsNorm = "rms_norm";
inline constexpr const char* kActivate = "activate";
inline constexpr const char* kPrologues = "rms_norm activate";

struct Norm {
  Matrix weight;
  Matrix residual;  // Optional.
  Matrix sum;       // With `residual`. It may be that, or x.
  float eps = 1e-6F;
  float weight_offset = 0;
};

// Arguments are already checked. `cols` is 0 only where each row's scale is to be written.
struct PrologueProblem {
  int64_t rows = 0;
  int cols = 0;  // Of the result.
  Matrix x;
  Norm norm;  // One of these two is present.
  Activation activation;

  Scaling scaling = Scaling::kNone;
  Matrix out;
  Matrix scale;         // Its stride is 0 along a dimension that one scale spans.
  int group_shift = 7;  // log2 of a group's width: 5 or 7.
  bool pow2_scales = false;

  NG_HOST_DEVICE constexpr bool is_norm() const { return norm.weight.present(); }
  constexpr bool is_present() const { return is_norm() || activation.function != NG_FUNCTION_NONE; }
  constexpr const char* operation() const { return is_norm() ? kRmsNorm : kActivate; }
  constexpr bool writes_nothing() const {
    return rows == 0 || (cols == 0 && scaling != Scaling::kRow);
  }

  NG_HOST_DEVICE float* scale_of(int64_t row, int col) const {
    return scale.at<float>(0, row, col >> group_shift);
  }
};

NG_HOST_DEVICE float normalized(float value, float inverse_rms, float weight, float weight_offset) {
  return value * inverse_rms * (weight + weight_offset);
}

inline void add_to_key(PlanKey& key, const PrologueProblem& problem) {
  key.add(problem.rows, problem.cols, problem.x, problem.norm.weight, problem.norm.residual,
          problem.norm.sum, problem.scaling, problem.out, problem.group_shift,
          problem.activation.function, problem.activation.interleaved,
          problem.activation.limit == INFINITY);
}

inline std::string describe(const PrologueProblem& problem) {
  return format("%" PRId64 " x %d elements", problem.rows, problem.cols);
}

}  // namespace ng
