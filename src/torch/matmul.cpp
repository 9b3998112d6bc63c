// The GEMM of torch.ops.narrowgemm that takes operands of any format.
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

}  // namespace
}  // namespace ng::binding
