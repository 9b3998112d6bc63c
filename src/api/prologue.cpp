#include "ops/prologue.hpp"

#include "api/boundary.hpp"

ng_status ng_rms_norm(const ng_rms_norm_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::rms_norm, args, call);
}

ng_status ng_rms_norm_plan(const ng_rms_norm_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::rms_norm, args, call, plan);
}

ng_status ng_activate(const ng_activate_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::activate, args, call);
}

ng_status ng_activate_plan(const ng_activate_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::activate, args, call, plan);
}
