// The expert layer for few tokens, as two GEMMs that each pick their experts from the ids.
#include "core/fusion.hpp"
#include "ops/dispatch.hpp"
#include "ops/layer.hpp"
#include "ops/moe_layer.hpp"

namespace ng::ops {
namespace {

bool has_fp8_input(const ExpertProduct& product) {
  return product.scaling != Scaling::kNone && product.given_scale.stride == 0;
}

// A GEMM as it is when a quantiser comes before it.
void shape_product(GemmProblem& gemm, int rows, const Fusion& fusion) {
  gemm.m = rows;
  gemm.x.codes = scratch_matrix(NG_FLOAT8_E4M3, gemm.k);
  gemm.x.scales = {nullptr, NG_FLOAT32};
  gemm.fusion = &fusion;
}

Status can_run(const char* operation, const GemmProblem& gemm, int device, const ng_call& call,
               const ng_plan* report, bool& can) {
  Unheard unheard(report);
  Dispatch dispatch(operation, device, call, unheard.get());
  NG_TRY(dispatch.prepare());
  registry::Plan fresh;
  const registry::Plan* plan = nullptr;
  NG_TRY(dispatch.find_plan(registry::Attempt{gemm}, fresh, plan));
  can = plan->form.has_value();
  return {};
}

Layer layer_of(const Matrix& x, const GemmProblem& gemm, const char* operation,
               const ExpertProduct& product) {
  PrologueProblem input;
  input.rows = gemm.m;
  input.cols = product.k;
  input.x = x;
  const ng_activations activations = product.scaling == Scaling::kGroup ? NG_ACTIVATIONS_FP8_GROUP
                                     : product.scaling == Scaling::kRow ? NG_ACTIVATIONS_FP8_TOKEN
                                                                        : NG_ACTIVATIONS_FP8_TENSOR;
  return {input,
          gemm,
          operation,
          {activations, product.scaling == Scaling::kGiven,
           const_cast<float*>(product.given_scale.data), product.pow2_scales}};
}

}  // namespace

Status run_unsorted_moe(const MoeLayer& layer, const ng_call& call, ng_plan* report, bool& taken) {
  const ExpertsProblem& problem = layer.problem;
  taken = problem.tokens <= kMostFusedTokens && has_fp8_input(problem.gate_up) &&
          has_fp8_input(problem.down) && !problem.weighs_input && !problem.up_scale.present() &&
          !layer.adapters;
  if (!taken) return {};

  const Fusion picks{.experts = &problem};
  const Fusion combines{.experts = &problem, .combines = true};
  GemmProblem gate_up = layer.gate_up;
  GemmProblem down = layer.down;
  shape_product(gate_up, problem.tokens, picks);
  shape_product(down, problem.slots(), combines);
  gate_up.gating.activation = problem.activation;
  gate_up.gating.dtype = problem.inner_dtype;
  gate_up.epilogue.out = scratch_matrix(problem.inner_dtype, down.k);

  NG_TRY(can_run(layer.gate_up_operation, gate_up, layer.device, call, report, taken));
  if (taken)
    NG_TRY(can_run(layer.down_operation, down, layer.device, unforced(call), report, taken));
  if (!taken) return {};

  Layer first = layer_of(problem.x, gate_up, layer.gate_up_operation, problem.gate_up);
  Layer second = layer_of(gate_up.epilogue.out, down, layer.down_operation, problem.down);
  return Layer::run({&first, &second}, layer.device, call, report);
}

}  // namespace ng::ops
