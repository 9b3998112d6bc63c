// The operations of torch.ops.narrowgemm that start from values: steps, and the layers around them.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using Parameters = std::vector<Parameter>;

Parameters join(std::initializer_list<Parameters> lists) {
  Parameters all;
  for (const Parameters& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Parameters all_within(size_t start, Parameters members) {
  for (Parameter& member : members) member = within(start, member);
  return members;
}

// `weight` makes the parameter of the norm's weight, which is optional in some operations.
Parameters norm_at(size_t start, Parameter (*weight)(const char*, ng_tensor ng_norm::*) = input) {
  return {within(start, weight("norm_weight", &ng_norm::weight)),
          within(start, optional_input("residual", &ng_norm::residual)),
          within(start, optional_output("residual_out", &ng_norm::residual_out)),
          within(start, real("eps", &ng_norm::eps)), within(start, flag("gemma", &ng_norm::gemma))};
}

Parameters activation_at(size_t start) {
  return {within(start, integer("function", &ng_activation::function)),
          within(start, flag("interleaved", &ng_activation::interleaved)),
          within(start, real("limit", &ng_activation::limit)),
          within(start, real("alpha", &ng_activation::alpha)),
          within(start, real("beta", &ng_activation::beta)),
          within(start, real("linear_beta", &ng_activation::linear_beta))};
}

Parameters step_output_at(size_t start) {
  return {within(start, output("codes", &ng_step_output::codes)),
          within(start, optional_output("scale", &ng_step_output::scale)),
          within(start, optional_input("given_scale", &ng_step_output::given_scale)),
          within(start, integer("format", &ng_step_output::format)),
          within(start, flag("pow2_scales", &ng_step_output::pow2_scales))};
}

// NOLINTBEGIN(bugprone-macro-parentheses): the literals are joined.
#define NG_LORA_PARAMETERS(name, start)                                               \
  join({NG_FACTOR_PARAMETERS(name, start, ng_lora),                                   \
        {within(start, optional_input(name "_offsets", &ng_lora::offsets))},          \
        all_within(start + offsetof(ng_lora, batch),                                  \
                   {optional_input(name "_ranks", &ng_lora_batch::ranks),             \
                    optional_input(name "_starts", &ng_lora_batch::starts),           \
                    optional_input(name "_lengths", &ng_lora_batch::lengths),         \
                    optional_input(name "_slots", &ng_lora_batch::slots),             \
                    optional_input(name "_permutation", &ng_lora_batch::permutation), \
                    integer(name "_segments", &ng_lora_batch::segments)})})
#define NG_EXPERT_LORA_PARAMETERS(name, start)             \
  join({NG_FACTOR_PARAMETERS(name, start, ng_expert_lora), \
        {within(start, optional_input(name "_ranks", &ng_expert_lora::ranks))}})
#define NG_FACTOR_PARAMETERS(name, start, Pool)                                                \
  all_within(start, {optional_input(name "_a", &Pool::a), optional_input(name "_b", &Pool::b), \
                     optional_input(name "_scalings", &Pool::scalings)})
// NOLINTEND(bugprone-macro-parentheses)

using NormArgs = ng_rms_norm_args;
const Binding<NormArgs, ng_rms_norm, ng_rms_norm_plan> kRmsNorm(
    "rms_norm", join({{input("x", &NormArgs::x)},
                      norm_at(offsetof(NormArgs, norm)),
                      step_output_at(offsetof(NormArgs, out))}));

using ActivateArgs = ng_activate_args;
const Binding<ActivateArgs, ng_activate, ng_activate_plan> kActivate(
    "activate", join({{input("x", &ActivateArgs::x)},
                      activation_at(offsetof(ActivateArgs, activation)),
                      step_output_at(offsetof(ActivateArgs, out))}));

using LinearArgs = ng_linear_args;

Parameters linear_after(const Parameters& step) {
  return join(
      {{input("x", &LinearArgs::x)},
       step,
       {NG_WEIGHT_PARAMETERS("w", offsetof(LinearArgs, w)),
        optional_input("input_scale", &LinearArgs::input_scale),
        optional_input("bias", &LinearArgs::bias), optional_input("addend", &LinearArgs::addend),
        output("out", &LinearArgs::out), integer("activations", &LinearArgs::activations),
        flag("pow2_scales", &LinearArgs::pow2_scales)}});
}

// Each argument costs host time, so a layer with a step or with adapters has an operator of its
// own.
const Binding<LinearArgs, ng_linear, ng_linear_plan> kLinear("linear", linear_after({}));
const Binding<LinearArgs, ng_linear, ng_linear_plan, 1> kNormLinear(
    "norm_linear", linear_after(norm_at(offsetof(LinearArgs, norm))));
const Binding<LinearArgs, ng_linear, ng_linear_plan, 2> kActivationLinear(
    "activation_linear", linear_after(activation_at(offsetof(LinearArgs, activation))));
const Binding<LinearArgs, ng_linear, ng_linear_plan, 3> kLoraLinear(
    "lora_linear", join({linear_after(join({norm_at(offsetof(LinearArgs, norm), optional_input),
                                            activation_at(offsetof(LinearArgs, activation))})),
                         NG_LORA_PARAMETERS("lora", offsetof(LinearArgs, lora))}));

using MlpArgs = ng_mlp_args;
const Parameters kMlpParameters = join(
    {{input("x", &MlpArgs::x)},
     norm_at(offsetof(MlpArgs, norm), optional_input),
     activation_at(offsetof(MlpArgs, activation)),
     {NG_WEIGHT_PARAMETERS("w_gate_up", offsetof(MlpArgs, w_gate_up)),
      NG_WEIGHT_PARAMETERS("w_down", offsetof(MlpArgs, w_down)),
      optional_input("gate_up_input_scale", &MlpArgs::gate_up_input_scale),
      optional_input("down_input_scale", &MlpArgs::down_input_scale),
      optional_input("gate_up_bias", &MlpArgs::gate_up_bias),
      optional_input("down_bias", &MlpArgs::down_bias), optional_input("addend", &MlpArgs::addend),
      output("out", &MlpArgs::out), integer("activations", &MlpArgs::activations),
      flag("pow2_scales", &MlpArgs::pow2_scales), flag("add_input", &MlpArgs::add_input)}});
const Binding<MlpArgs, ng_mlp, ng_mlp_plan> kMlp("mlp", kMlpParameters);
const Binding<MlpArgs, ng_mlp, ng_mlp_plan, 1> kLoraMlp(
    "lora_mlp",
    join({kMlpParameters, NG_LORA_PARAMETERS("gate_up_lora", offsetof(MlpArgs, gate_up_lora)),
          NG_LORA_PARAMETERS("down_lora", offsetof(MlpArgs, down_lora))}));

using MoeArgs = ng_moe_args;
const Parameters kMoeParameters = join(
    {{input("x", &MoeArgs::x), input("expert_ids", &MoeArgs::expert_ids),
      input("expert_weights", &MoeArgs::expert_weights)},
     activation_at(offsetof(MoeArgs, activation)),
     {NG_WEIGHT_PARAMETERS("w_gate_up", offsetof(MoeArgs, w_gate_up)),
      NG_WEIGHT_PARAMETERS("w_down", offsetof(MoeArgs, w_down)),
      optional_input("gate_up_input_scale", &MoeArgs::gate_up_input_scale),
      optional_input("down_input_scale", &MoeArgs::down_input_scale),
      optional_input("gate_up_bias", &MoeArgs::gate_up_bias),
      optional_input("down_bias", &MoeArgs::down_bias),
      optional_input("up_scale", &MoeArgs::up_scale),
      optional_input("expert_map", &MoeArgs::expert_map),
      optional_input("addend", &MoeArgs::addend), output("out", &MoeArgs::out),
      real("scale", &MoeArgs::scale), integer("first_expert", &MoeArgs::first_expert),
      integer("expected_rows", &MoeArgs::expected_rows),
      integer("activations", &MoeArgs::activations), flag("pow2_scales", &MoeArgs::pow2_scales),
      flag("weigh_input", &MoeArgs::weigh_input)}});
const Binding<MoeArgs, ng_moe, ng_moe_plan> kMoe("moe", kMoeParameters);
const Binding<MoeArgs, ng_moe, ng_moe_plan, 1> kLoraMoe(
    "lora_moe", join({kMoeParameters,
                      {input("adapters", &MoeArgs::adapters)},
                      NG_EXPERT_LORA_PARAMETERS("gate_up_lora", offsetof(MoeArgs, gate_up_lora)),
                      NG_EXPERT_LORA_PARAMETERS("down_lora", offsetof(MoeArgs, down_lora))}));

}  // namespace
}  // namespace ng::binding
