// What every operation does once its arguments are checked: plan, and then report or launch.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/gemm_problem.hpp"
#include "core/log.hpp"
#include "core/plan_key.hpp"
#include "cuda/device.hpp"
#include "registry/plan_cache.hpp"
#include "registry/planner.hpp"

namespace ng::ops {

// The steps of `dispatch`, for an operation that plans more than one kernel to take on its own.
class Dispatch {
 public:
  Dispatch(const char* operation, int device, const ng_call& call, ng_plan* report)
      : operation_(operation), device_(device), call_(call), report_(report) {}

  // Checks the call, and finds the device and the settings in force. It comes first.
  Status prepare();

  // For a GEMM that an earlier kernel of the same call precedes. That kernel lets it start only
  // after its own wait, when whatever wrote the weights has ended, so they may load at once.
  void follow_own_kernel() { target_.options.constant_weights = true; }

  // False when the caller describes a device or asks for reasons, which leaves no trace.
  bool is_cached() const {
    return report_ == nullptr || (report_->device == nullptr && report_->visit == nullptr);
  }
  std::string_view forced_label() const { return call_.kernel == nullptr ? "" : call_.kernel; }
  void add_call_to_key(PlanKey& key) const;

  // Points `plan` at `fresh`, or at an entry of the cache that lasts until this thread plans again.
  template <class Problem>
  Status find_plan(const Problem& problem, registry::Plan& fresh,
                   const registry::Plan*& plan) const;

  // For a plan that must outlast the next.
  template <class Problem>
  Status copy_plan(const Problem& problem, registry::Plan& plan) const {
    const registry::Plan* found = nullptr;
    NG_TRY(find_plan(problem, plan, found));
    if (found != &plan) plan = *found;
    return {};
  }

  Status make_request(registry::Request& request) const;
  void log_new_plan(const registry::Plan& plan, const std::string& problem) const;
  // Here and below, `scratch_bytes` is for all of the call's kernels.
  void report(const registry::Plan& plan, size_t scratch_bytes) const;

  // Checks or allocates the scratch, and makes the device current for as long as this object lives.
  Status begin_launch(const registry::Plan& plan, size_t scratch_bytes, Launch& launch);

 private:
  Status find_forced(registry::Forced& forced) const;
  Status find_scratch(const registry::Plan& plan, size_t needed, void*& scratch) const;

  const char* operation_;
  int device_;
  const ng_call& call_;
  ng_plan* report_;
  Target target_;
  cuda::DeviceGuard guard_;
};

// The report of a kernel whose candidates the caller does not hear of. It plans for the same
// device.
class Unheard {
 public:
  explicit Unheard(const ng_plan* report) {
    if (report != nullptr) report_.emplace(*report).visit = nullptr;
  }

  ng_plan* get() { return report_ ? &*report_ : nullptr; }

 private:
  std::optional<ng_plan> report_;
};

inline ng_call unforced(ng_call call) {
  call.kernel = nullptr;
  return call;
}

template <class Problem>
Status run_plan(const registry::Plan& plan, const Problem& problem, const Launch& launch) {
  return registry::kernels_for<Problem>()[plan.kernel].launch(problem, plan.config, launch);
}

template <class Problem>
Status Dispatch::find_plan(const Problem& problem, registry::Plan& fresh,
                           const registry::Plan*& plan) const {
  thread_local registry::PlanCache cache;
  PlanKey key;
  add_call_to_key(key);
  add_to_key(key, problem);
  plan = is_cached() ? cache.find(key, forced_label()) : nullptr;
  if (plan != nullptr) return {};

  registry::Request request;
  NG_TRY(make_request(request));
  NG_TRY(make_plan(problem, request, fresh));
  plan = &fresh;
  if (is_cached()) {
    cache.insert(key, forced_label(), fresh);
    log_new_plan(fresh, is_logged(NG_LOG_DEBUG) ? describe(problem) : "");
  }
  return {};
}

// Runs the problem on `device`, or only fills `report` if there is one. `operation` is a string
// literal. Beside `Problem` stand `add_to_key(PlanKey&, const Problem&)` and, for the log,
// `std::string describe(const Problem&)`.
template <class Problem>
Status dispatch(const char* operation, const Problem& problem, int device, const ng_call& call,
                ng_plan* report) {
  Dispatch steps(operation, device, call, report);
  NG_TRY(steps.prepare());
  registry::Plan fresh;
  const registry::Plan* plan = nullptr;
  NG_TRY(steps.find_plan(problem, fresh, plan));
  if (report != nullptr) {
    steps.report(*plan, plan->config.scratch_bytes);
    return {};
  }
  Launch launch;
  NG_TRY(steps.begin_launch(*plan, plan->config.scratch_bytes, launch));
  if constexpr (std::is_same_v<Problem, GemmProblem>) launch.gemm_us = plan->config.estimated_us;
  return run_plan(*plan, problem, launch);
}

// For a call with nothing to compute. A bad call or setting is still an error.
Status dispatch_nothing(const char* operation, int device, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
