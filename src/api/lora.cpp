#include "ops/lora.hpp"

#include "api/boundary.hpp"

ng_status ng_lora_shrink(const ng_lora_shrink_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::lora_shrink, args, call);
}

ng_status ng_lora_shrink_plan(const ng_lora_shrink_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::lora_shrink, args, call, plan);
}

ng_status ng_lora_expand(const ng_lora_expand_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::lora_expand, args, call);
}

ng_status ng_lora_expand_plan(const ng_lora_expand_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::lora_expand, args, call, plan);
}

ng_status ng_lora_lookup(const ng_lora_lookup_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::lora_lookup, args, call);
}

ng_status ng_lora_lookup_plan(const ng_lora_lookup_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::lora_lookup, args, call, plan);
}
