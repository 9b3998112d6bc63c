#include "ops/quantize_fp8.hpp"

#include "api/boundary.hpp"

ng_status ng_quantize_fp8(const ng_quantize_fp8_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::quantize_fp8, args, call);
}

ng_status ng_quantize_fp8_plan(const ng_quantize_fp8_args* args, const ng_call* call,
                               ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::quantize_fp8, args, call, plan);
}

ng_status ng_dequantize_fp8(const ng_dequantize_fp8_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::dequantize_fp8, args, call);
}

ng_status ng_dequantize_fp8_plan(const ng_dequantize_fp8_args* args, const ng_call* call,
                                 ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::dequantize_fp8, args, call, plan);
}
