// The entry points of the GEMM and the layers, and of their short forms.
#include "ops/matmul.hpp"

#include "api/boundary.hpp"
#include "ops/linear.hpp"
#include "ops/moe.hpp"
#include "ops/short_forms.hpp"

ng_status ng_matmul(const ng_matmul_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::matmul, args, call);
}

ng_status ng_matmul_plan(const ng_matmul_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::matmul, args, call, plan);
}

ng_status ng_linear(const ng_linear_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::linear, args, call);
}

ng_status ng_linear_plan(const ng_linear_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::linear, args, call, plan);
}

ng_status ng_mlp(const ng_mlp_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::mlp, args, call);
}

ng_status ng_mlp_plan(const ng_mlp_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::mlp, args, call, plan);
}

ng_status ng_moe(const ng_moe_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::moe, args, call);
}

ng_status ng_moe_plan(const ng_moe_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::moe, args, call, plan);
}

ng_status ng_gemm(const ng_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::gemm, args, call);
}

ng_status ng_gemm_plan(const ng_gemm_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::gemm, args, call, plan);
}

ng_status ng_fp8_scaled_gemm(const ng_fp8_scaled_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_scaled_gemm, args, call);
}

ng_status ng_fp8_scaled_gemm_plan(const ng_fp8_scaled_gemm_args* args, const ng_call* call,
                                  ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_scaled_gemm, args, call, plan);
}

ng_status ng_fp8_block_gemm(const ng_fp8_block_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_block_gemm, args, call);
}

ng_status ng_fp8_block_gemm_plan(const ng_fp8_block_gemm_args* args, const ng_call* call,
                                 ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_block_gemm, args, call, plan);
}

ng_status ng_fp8_grouped_gemm(const ng_fp8_grouped_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_grouped_gemm, args, call);
}

ng_status ng_fp8_grouped_gemm_plan(const ng_fp8_grouped_gemm_args* args, const ng_call* call,
                                   ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_grouped_gemm, args, call, plan);
}

ng_status ng_nvfp4_gemm(const ng_nvfp4_gemm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::nvfp4_gemm, args, call);
}

ng_status ng_nvfp4_gemm_plan(const ng_nvfp4_gemm_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::nvfp4_gemm, args, call, plan);
}

ng_status ng_fp8_experts(const ng_fp8_experts_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::fp8_experts, args, call);
}

ng_status ng_fp8_experts_plan(const ng_fp8_experts_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::fp8_experts, args, call, plan);
}
