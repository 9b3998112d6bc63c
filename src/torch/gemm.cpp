// The matrix products of torch.ops.narrowgemm.
#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using BlockArgs = ng_fp8_block_gemm_args;

const Binding<BlockArgs, ng_fp8_block_gemm, ng_fp8_block_gemm_plan> kFp8BlockGemm(
    "fp8_block_gemm", {
                          input("x", &BlockArgs::x),
                          input("x_scale", &BlockArgs::x_scale),
                          input("w", &BlockArgs::w),
                          input("w_scale", &BlockArgs::w_scale),
                          optional_input("bias", &BlockArgs::bias),
                          optional_input("addend", &BlockArgs::addend),
                          output("out", &BlockArgs::out),
                          real("alpha", &BlockArgs::alpha),
                          integer("n_offset", &BlockArgs::n_offset),
                          integer("k_offset", &BlockArgs::k_offset),
                      });

using ScaledArgs = ng_fp8_scaled_gemm_args;

const Binding<ScaledArgs, ng_fp8_scaled_gemm, ng_fp8_scaled_gemm_plan> kFp8ScaledGemm(
    "fp8_scaled_gemm", {
                           input("x", &ScaledArgs::x),
                           input("x_scale", &ScaledArgs::x_scale),
                           input("w", &ScaledArgs::w),
                           input("w_scale", &ScaledArgs::w_scale),
                           optional_input("bias", &ScaledArgs::bias),
                           output("out", &ScaledArgs::out),
                           flag("fast_accumulation", &ScaledArgs::fast_accumulation),
                       });

const Binding<ng_gemm_args, ng_gemm, ng_gemm_plan> kGemm("gemm",
                                                         {
                                                             input("x", &ng_gemm_args::x),
                                                             input("w", &ng_gemm_args::w),
                                                             optional_input("bias",
                                                                            &ng_gemm_args::bias),
                                                             output("out", &ng_gemm_args::out),
                                                         });

}  // namespace
}  // namespace ng::binding
