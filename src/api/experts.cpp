#include "api/boundary.hpp"
#include "ops/fp8_experts.hpp"
#include "ops/fp8_grouped_gemm.hpp"

ng_status ng_fp8_grouped_gemm(const ng_fp8_grouped_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_grouped_gemm, args, call);
}

ng_status ng_fp8_grouped_gemm_plan(const ng_fp8_grouped_gemm_args* args, const ng_call* call,
                                   ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_grouped_gemm, args, call, plan);
}

ng_status ng_fp8_experts(const ng_fp8_experts_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_experts, args, call);
}

ng_status ng_fp8_experts_plan(const ng_fp8_experts_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_experts, args, call, plan);
}
