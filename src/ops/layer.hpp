// The kernels of one linear layer: a prologue, a quantiser and a GEMM, each where it is needed.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/gemm_problem.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/prologue_problem.hpp"
#include "core/quant_problem.hpp"
#include "narrowgemm/linear.h"
#include "ops/arena.hpp"
#include "registry/forms.hpp"

namespace ng::ops {

// Rows in the scratch start on cache lines, so TMA takes them whatever K is.
Matrix scratch_matrix(ng_dtype dtype, int64_t cols);

class Layer {
 public:
  // Arguments are already checked. `prologue` has x, and perhaps a step. `gemm` lacks all of x but
  // its format.
  Layer(const PrologueProblem& prologue, const GemmProblem& gemm, const char* operation,
        const ng_linear_args& args, ng_activations activations);

  // Runs layers in turn, or only fills `report`, with the first one's GEMM. Between two layers, the
  // output of one and the x of the next are a matrix that this places in the scratch, unless the
  // planner makes the later one's activation the last step of the earlier one's GEMM.
  static Status run(std::initializer_list<Layer*> layers, int device, const ng_call& call,
                    ng_plan* report);

 private:
  template <class Problem>
  struct Step {
    Problem problem;
    bool is_needed = false;
    registry::Plan plan{};
  };

  void describe_fp8(const ng_linear_args& args, ng_activations activations);
  void describe_nvfp4(const ng_linear_args& args);
  void place(Arena& arena);
  void place_result(Layer& next, Arena& arena);
  std::optional<registry::FusedForm> gated_form(const Layer& next) const;
  void leave_step_to_earlier_gemm(Scaling scaling);
  Status plan_gemm(int device, const ng_call& call, ng_plan* report, Layer* next);
  Status plan(int device, const ng_call& call, ng_plan* report, Layer* next);
  size_t kernel_scratch_bytes() const;
  bool precedes_gemm() const { return prologue_.is_needed || fp8_.is_needed || nvfp4_.is_needed; }
  bool follows_own_kernel() const { return precedes_gemm() || follows_gated_gemm_; }
  bool is_idle() const { return !precedes_gemm() && !gemm_.is_needed; }
  Status launch(Launch launch) const;

  const char* operation_;
  ng_activations activations_;
  Step<PrologueProblem> prologue_;
  Step<QuantProblem> fp8_;
  Step<Nvfp4Problem> nvfp4_;
  Step<GemmProblem> gemm_;
  int64_t scale_count_ = 1;          // Of FP8.
  bool follows_gated_gemm_ = false;  // Which writes what the prologue would have.
};

}  // namespace ng::ops
