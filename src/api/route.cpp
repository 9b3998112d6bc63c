#include "ops/route.hpp"

#include "api/boundary.hpp"

ng_status ng_route(const ng_route_args* args, const ng_call* call) {
  return ng::api::run_operation(ng::ops::route, args, call);
}

ng_status ng_route_plan(const ng_route_args* args, const ng_call* call, ng_plan* plan) {
  return ng::api::plan_operation(ng::ops::route, args, call, plan);
}
