// The operations of torch.ops.narrowgemm that take operands of any format.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

// A member of an ng_operand, which starts at `start` in the argument struct.
Parameter within(size_t start, Parameter member) {
  member.offset += start;
  return member;
}

using MatmulArgs = ng_matmul_args;
constexpr size_t kX = offsetof(MatmulArgs, x);
constexpr size_t kW = offsetof(MatmulArgs, w);

const Binding<MatmulArgs, ng_matmul, ng_matmul_plan> kMatmul(
    "matmul", {
                  within(kX, input("x", &ng_operand::codes)),
                  within(kX, optional_input("x_scale", &ng_operand::scale)),
                  within(kX, optional_input("x_global_scale", &ng_operand::global_scale)),
                  within(kX, integer("x_format", &ng_operand::format)),
                  within(kX, integer("x_scale_layout", &ng_operand::scale_layout)),
                  within(kW, input("w", &ng_operand::codes)),
                  within(kW, optional_input("w_scale", &ng_operand::scale)),
                  within(kW, optional_input("w_global_scale", &ng_operand::global_scale)),
                  within(kW, integer("w_format", &ng_operand::format)),
                  within(kW, integer("w_scale_layout", &ng_operand::scale_layout)),
                  within(kW, integer("w_row_offset", &ng_operand::row_offset)),
                  within(kW, integer("w_k_offset", &ng_operand::k_offset)),
                  optional_input("offsets", &MatmulArgs::offsets),
                  optional_input("counts", &MatmulArgs::counts),
                  optional_input("indices", &MatmulArgs::indices),
                  optional_input("bias", &MatmulArgs::bias),
                  optional_input("addend", &MatmulArgs::addend),
                  output("out", &MatmulArgs::out),
                  real("alpha", &MatmulArgs::alpha),
                  integer("expected_rows", &MatmulArgs::expected_rows),
                  flag("fast_accumulation", &MatmulArgs::fast_accumulation),
              });

using LinearArgs = ng_linear_args;
constexpr size_t kWeights = offsetof(LinearArgs, w);

const Binding<LinearArgs, ng_linear, ng_linear_plan> kLinear(
    "linear", {
                  input("x", &LinearArgs::x),
                  within(kWeights, input("w", &ng_operand::codes)),
                  within(kWeights, optional_input("w_scale", &ng_operand::scale)),
                  within(kWeights, optional_input("w_global_scale", &ng_operand::global_scale)),
                  within(kWeights, integer("w_format", &ng_operand::format)),
                  within(kWeights, integer("w_scale_layout", &ng_operand::scale_layout)),
                  within(kWeights, integer("w_row_offset", &ng_operand::row_offset)),
                  within(kWeights, integer("w_k_offset", &ng_operand::k_offset)),
                  optional_input("input_scale", &LinearArgs::input_scale),
                  optional_input("bias", &LinearArgs::bias),
                  optional_input("addend", &LinearArgs::addend),
                  output("out", &LinearArgs::out),
                  integer("activations", &LinearArgs::activations),
                  flag("pow2_scales", &LinearArgs::pow2_scales),
              });

using MoeArgs = ng_moe_args;
constexpr size_t kUp = offsetof(MoeArgs, w_gate_up);
constexpr size_t kDown = offsetof(MoeArgs, w_down);

const Binding<MoeArgs, ng_moe, ng_moe_plan> kMoe(
    "moe", {
               input("x", &MoeArgs::x),
               input("expert_ids", &MoeArgs::expert_ids),
               input("expert_weights", &MoeArgs::expert_weights),
               within(kUp, input("w_gate_up", &ng_operand::codes)),
               within(kUp, optional_input("w_gate_up_scale", &ng_operand::scale)),
               within(kUp, optional_input("w_gate_up_global_scale", &ng_operand::global_scale)),
               within(kUp, integer("w_gate_up_format", &ng_operand::format)),
               within(kUp, integer("w_gate_up_scale_layout", &ng_operand::scale_layout)),
               within(kUp, integer("w_gate_up_row_offset", &ng_operand::row_offset)),
               within(kUp, integer("w_gate_up_k_offset", &ng_operand::k_offset)),
               within(kDown, input("w_down", &ng_operand::codes)),
               within(kDown, optional_input("w_down_scale", &ng_operand::scale)),
               within(kDown, optional_input("w_down_global_scale", &ng_operand::global_scale)),
               within(kDown, integer("w_down_format", &ng_operand::format)),
               within(kDown, integer("w_down_scale_layout", &ng_operand::scale_layout)),
               within(kDown, integer("w_down_row_offset", &ng_operand::row_offset)),
               within(kDown, integer("w_down_k_offset", &ng_operand::k_offset)),
               optional_input("expert_map", &MoeArgs::expert_map),
               output("out", &MoeArgs::out),
               real("scale", &MoeArgs::scale),
               integer("first_expert", &MoeArgs::first_expert),
               integer("expected_rows", &MoeArgs::expected_rows),
           });

}  // namespace
}  // namespace ng::binding
