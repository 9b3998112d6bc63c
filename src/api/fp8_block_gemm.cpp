#include "ops/fp8_block_gemm.hpp"

#include "api/boundary.hpp"

ng_status ng_fp8_block_gemm(const ng_fp8_block_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_block_gemm, args, call);
}

ng_status ng_fp8_block_gemm_plan(const ng_fp8_block_gemm_args* args, const ng_call* call,
                                 ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_block_gemm, args, call, plan);
}
