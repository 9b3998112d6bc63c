// The kernels of one linear layer: a prologue, a quantiser, a GEMM and LoRA's two, where needed.
#pragma once

#include <array>
#include <initializer_list>

#include "core/fusion.hpp"
#include "core/gemm_problem.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/prologue_problem.hpp"
#include "core/quant_problem.hpp"
#include "narrowgemm/linear.h"
#include "ops/arena.hpp"
#include "ops/lora_update.hpp"
#include "registry/forms.hpp"

namespace ng::ops {

// Rows in the scratch start on cache lines, so TMA takes them whatever K is.
Matrix scratch_matrix(ng_dtype dtype, int64_t cols);

class Layer {
 public:
  // How a layer's input is quantised.
  struct Input {
    ng_activations activations;
    bool is_static;
    void* scale;  // One FP32, if it is static.
    bool pow2_scales;
  };

  // Arguments are already checked. `prologue` has x, and perhaps a step. `gemm` lacks all of x but
  // its format. It may have a gating with a 16-bit result, and a fusion with no input. Any
  // `lora` has work, and outlives this. It reads the step's result, which is then kept in 16 bits.
  Layer(const PrologueProblem& prologue, const GemmProblem& gemm, const char* operation,
        const Input& input, LoraUpdate* lora = nullptr);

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

  using Forms = std::array<registry::FusedForm, 4>;

  void describe_fp8(const Input& input);
  void describe_nvfp4(const Input& input);
  void place(Arena& arena);
  void place_result(Layer& next, Arena& arena);
  registry::FusedForm gated_form(const Layer& next, bool keeps_quantiser) const;
  Fusion fusion_with_input() const;
  int list_forms(const Layer* next, const Fusion& fusion, Forms& forms) const;
  void leave_step_to_earlier_gemm(Scaling scaling);
  Status plan_gemm(int device, const ng_call& call, ng_plan* report, Layer* next);
  Status plan(int device, const ng_call& call, ng_plan* report, Layer* next);
  size_t kernel_scratch_bytes() const;
  bool precedes_gemm() const {
    return prologue_.is_needed || fp8_.is_needed || nvfp4_.is_needed || lora_ != nullptr;
  }
  bool follows_own_kernel() const { return precedes_gemm() || follows_gemm_; }
  bool is_idle() const { return !precedes_gemm() && !gemm_.is_needed; }
  Status launch(const Launch& launch) const;
  Status launch_gemm(Launch launch) const;

  const char* operation_;
  ng_activations activations_;
  Step<PrologueProblem> prologue_;
  Step<QuantProblem> fp8_;
  Step<Nvfp4Problem> nvfp4_;
  Step<GemmProblem> gemm_;
  LoraUpdate* lora_;
  int64_t scale_count_ = 1;           // Of FP8.
  Scaling scaling_ = Scaling::kNone;  // Of FP8, unless it takes a scale from several tokens.
  bool follows_gemm_ = false;         // That of an earlier layer.
  bool follows_gated_gemm_ = false;   // Which writes what the prologue would have.
  bool makes_own_input_ = false;      // The GEMM quantises, and without adapters does the step too.
};

}  // namespace ng::ops
