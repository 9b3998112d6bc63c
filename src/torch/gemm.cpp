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

}  // namespace
}  // namespace ng::binding
