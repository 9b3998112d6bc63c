// The NVFP4 operations of torch.ops.narrowgemm.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using GemmArgs = ng_nvfp4_gemm_args;
using QuantizeArgs = ng_quantize_nvfp4_args;
using DequantizeArgs = ng_dequantize_nvfp4_args;
using ConvertArgs = ng_convert_nvfp4_scales_args;

const Binding<GemmArgs, ng_nvfp4_gemm, ng_nvfp4_gemm_plan> kNvfp4Gemm(
    "nvfp4_gemm", {
                      input("x", &GemmArgs::x),
                      optional_input("x_scale", &GemmArgs::x_scale),
                      input("w", &GemmArgs::w),
                      input("w_scale", &GemmArgs::w_scale),
                      optional_input("device_alpha", &GemmArgs::device_alpha),
                      optional_input("bias", &GemmArgs::bias),
                      output("out", &GemmArgs::out),
                      real("alpha", &GemmArgs::alpha),
                      integer("x_scale_layout", &GemmArgs::x_scale_layout),
                      integer("w_scale_layout", &GemmArgs::w_scale_layout),
                  });

const Binding<QuantizeArgs, ng_quantize_nvfp4, ng_quantize_nvfp4_plan> kQuantizeNvfp4(
    "quantize_nvfp4", {
                          input("x", &QuantizeArgs::x),
                          input("global_scale", &QuantizeArgs::global_scale),
                          output("codes", &QuantizeArgs::codes),
                          output("scale", &QuantizeArgs::scale),
                          integer("layout", &QuantizeArgs::layout),
                      });

const Binding<DequantizeArgs, ng_dequantize_nvfp4, ng_dequantize_nvfp4_plan> kDequantizeNvfp4(
    "dequantize_nvfp4", {
                            input("codes", &DequantizeArgs::codes),
                            input("scale", &DequantizeArgs::scale),
                            optional_input("global_scale", &DequantizeArgs::global_scale),
                            output("out", &DequantizeArgs::out),
                            integer("layout", &DequantizeArgs::layout),
                        });

const Binding<ConvertArgs, ng_convert_nvfp4_scales, ng_convert_nvfp4_scales_plan> kConvertScales(
    "convert_nvfp4_scales", {
                                input("scale", &ConvertArgs::scale),
                                output("out", &ConvertArgs::out),
                                integer("batch", &ConvertArgs::batch),
                                integer("rows", &ConvertArgs::rows),
                                integer("columns", &ConvertArgs::columns),
                                integer("layout", &ConvertArgs::layout),
                                integer("out_layout", &ConvertArgs::out_layout),
                            });

}  // namespace
}  // namespace ng::binding
