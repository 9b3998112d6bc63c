// The quantisers of torch.ops.narrowgemm.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using QuantizeArgs = ng_quantize_fp8_args;
using DequantizeArgs = ng_dequantize_fp8_args;

const Binding<QuantizeArgs, ng_quantize_fp8, ng_quantize_fp8_plan> kQuantizeFp8(
    "quantize_fp8", {
                        input("x", &QuantizeArgs::x),
                        output("codes", &QuantizeArgs::codes),
                        output("scale", &QuantizeArgs::scale),
                        integer("granularity", &QuantizeArgs::granularity),
                        integer("block_size", &QuantizeArgs::block_size),
                        integer("rule", &QuantizeArgs::rule),
                        flag("pow2_scales", &QuantizeArgs::pow2_scales),
                    });

// A schema says for good whether a tensor is written, so a given scale needs its own operator.
QuantizeArgs with_given_scale(QuantizeArgs args) {
  args.granularity = NG_PER_TENSOR;
  args.rule = NG_SCALE_GIVEN;
  return args;
}

ng_status run_with_scale(const QuantizeArgs* args, const ng_call* call) {
  const QuantizeArgs whole = with_given_scale(*args);
  return ng_quantize_fp8(&whole, call);
}

ng_status plan_with_scale(const QuantizeArgs* args, const ng_call* call, ng_plan* plan) {
  const QuantizeArgs whole = with_given_scale(*args);
  return ng_quantize_fp8_plan(&whole, call, plan);
}

const Binding<QuantizeArgs, run_with_scale, plan_with_scale> kQuantizeFp8WithScale(
    "quantize_fp8_with_scale", {
                                   input("x", &QuantizeArgs::x),
                                   input("scale", &QuantizeArgs::scale),
                                   output("codes", &QuantizeArgs::codes),
                               });

const Binding<DequantizeArgs, ng_dequantize_fp8, ng_dequantize_fp8_plan> kDequantizeFp8(
    "dequantize_fp8", {
                          input("codes", &DequantizeArgs::codes),
                          input("scale", &DequantizeArgs::scale),
                          output("out", &DequantizeArgs::out),
                          integer("granularity", &DequantizeArgs::granularity),
                          integer("block_size", &DequantizeArgs::block_size),
                      });

}  // namespace
}  // namespace ng::binding
