// The operations of torch.ops.narrowgemm that take operands of any format.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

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
                  NG_WEIGHT_PARAMETERS("w", kW),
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

using MoeArgs = ng_moe_args;
constexpr size_t kUp = offsetof(MoeArgs, w_gate_up);
constexpr size_t kDown = offsetof(MoeArgs, w_down);

const Binding<MoeArgs, ng_moe, ng_moe_plan> kMoe(
    "moe", {
               input("x", &MoeArgs::x),
               input("expert_ids", &MoeArgs::expert_ids),
               input("expert_weights", &MoeArgs::expert_weights),
               NG_WEIGHT_PARAMETERS("w_gate_up", kUp),
               NG_WEIGHT_PARAMETERS("w_down", kDown),
               optional_input("expert_map", &MoeArgs::expert_map),
               output("out", &MoeArgs::out),
               real("scale", &MoeArgs::scale),
               integer("first_expert", &MoeArgs::first_expert),
               integer("expected_rows", &MoeArgs::expected_rows),
           });

}  // namespace
}  // namespace ng::binding
