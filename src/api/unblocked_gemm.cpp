#include "ops/unblocked_gemm.hpp"

#include "api/boundary.hpp"

ng_status ng_fp8_scaled_gemm(const ng_fp8_scaled_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_scaled_gemm, args, call);
}

ng_status ng_fp8_scaled_gemm_plan(const ng_fp8_scaled_gemm_args* args, const ng_call* call,
                                  ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_scaled_gemm, args, call, plan);
}

ng_status ng_gemm(const ng_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::gemm, args, call);
}

ng_status ng_gemm_plan(const ng_gemm_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::gemm, args, call, plan);
}
