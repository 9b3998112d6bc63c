#include "ops/dispatch.hpp"

#include <functional>
#include <utility>
#include <vector>

#include "core/build.hpp"
#include "core/device_models.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"

namespace ng::ops {

Status Dispatch::prepare() {
  target_.device = &cpu_device();
  if (call_.cpu_threads < 0) {
    return invalid_argument("cpu_threads is %d; it should be 0 or more", call_.cpu_threads);
  }
  Options& options = target_.options;
  NG_TRY(options_of(call_, options));

  if (report_ != nullptr && report_->device != nullptr) {
    target_.device = report_->device;
    return check_description(*target_.device);
  }
  if (device_ == NG_CPU) return {};
  const cuda::Device* gpu = nullptr;
  NG_TRY(cuda::find_device(device_, gpu));
  if (gpu->architecture == 0) {
    return unsupported(
        "cuda:%d has compute capability %d.%d, but this build holds code only for \"%s\"", device_,
        gpu->info.capability / 10, gpu->info.capability % 10, built_architectures());
  }
  // Code for earlier GPUs lacks the wait for its predecessor, even when a later one runs its PTX.
  if (gpu->architecture < 90) options.dependent_launch = false;
  target_.device = &gpu->info;
  return {};
}

void Dispatch::add_call_to_key(PlanKey& key) const {
  const Options& options = target_.options;
  const std::string_view label = forced_label();
  key.add(reinterpret_cast<uintptr_t>(operation_), device_, plan_epoch(), options.num_sms,
          options.dependent_launch, options.constant_weights, options.batch_invariant,
          label.empty() ? 0 : std::hash<std::string_view>{}(label));
}

// The call's own label comes before the setting's.
Status Dispatch::find_forced(registry::Forced& forced) const {
  if (!forced_label().empty()) {
    NG_TRY(parse_label(registry::all_kernels(), forced_label(), "kernel", forced));
    if (registry::serves(*forced.kernel, operation_)) return {};
    return invalid_argument("%s, a kernel of %s; it should be one of %s", forced.origin.c_str(),
                            join(split(forced.kernel->operation, " "), ", ").c_str(), operation_);
  }
  const ForcedKernels setting = forced_kernels();
  std::vector<registry::Forced> list;
  NG_TRY(parse_labels(registry::all_kernels(), setting.labels, setting.source, list));
  for (registry::Forced& entry : list) {
    if (registry::competes_for(*entry.kernel, operation_, target_.device->capability)) {
      forced = std::move(entry);
    }
  }
  return {};
}

Status Dispatch::make_request(registry::Request& request) const {
  request.operation = operation_;
  request.target = target_;
  request.must_be_built = report_ == nullptr || report_->device == nullptr;
  if (report_ != nullptr && report_->visit != nullptr) {
    request.visit = std::bind_front(report_->visit, report_->context);
  }
  return find_forced(request.forced);
}

void Dispatch::log_new_plan(const registry::Plan& plan, const std::string& problem) const {
  // A form that no kernel takes has no label, and the call then runs another way.
  if (is_logged(NG_LOG_DEBUG) && !plan.label.empty()) {
    log_message(NG_LOG_DEBUG,
                format("%s with %s runs %s", operation_, problem.c_str(), plan.label.c_str()));
  }
  // The text leaves out the problem, so that a handler can show each reason once.
  if (plan.layout_fault != nullptr) {
    log_message(NG_LOG_WARNING, format("%s falls back to a slower kernel because of a layout: %s",
                                       operation_, plan.layout_fault));
  }
}

void Dispatch::report(const registry::Plan& plan, size_t scratch_bytes) const {
  copy_text(report_->label, plan.label);
  report_->scratch_bytes = scratch_bytes;
}

Status Dispatch::find_scratch(const registry::Plan& plan, size_t needed, void*& scratch) const {
  scratch = call_.scratch;
  if (needed == 0) return {};
  if (const size_t given = scratch == nullptr ? 0 : call_.scratch_bytes; given < needed) {
    if (call_.allocate == nullptr) {
      return {NG_SCRATCH_TOO_SMALL, format("scratch has %zu bytes; it should have %zu for %s",
                                           given, needed, plan.label.c_str())};
    }
    scratch = call_.allocate(call_.allocate_context, needed);
    if (scratch == nullptr) {
      return {NG_OUT_OF_MEMORY, format("out of memory for the %zu bytes of workspace that %s needs",
                                       needed, plan.label.c_str())};
    }
  }
  if (is_aligned(scratch, 16)) return {};
  return invalid_argument("scratch starts at %p; it should be aligned to 16 bytes", scratch);
}

Status Dispatch::begin_launch(const registry::Plan& plan, size_t scratch_bytes, Launch& launch) {
  if (device_ != NG_CPU) NG_TRY(guard_.enter(device_));
  void* scratch = nullptr;
  NG_TRY(find_scratch(plan, scratch_bytes, scratch));
  launch = {.target = target_,
            .stream = call_.stream,
            .scratch = scratch,
            .cpu_threads = call_.cpu_threads > 0 ? call_.cpu_threads : cpu_device().sm_count,
            .followed = call_.followed != 0};
  return {};
}

Status dispatch_nothing(const char* operation, int device, const ng_call& call, ng_plan* report) {
  Dispatch steps(operation, device, call, report);
  NG_TRY(steps.prepare());
  registry::Request request;
  NG_TRY(steps.make_request(request));
  if (report != nullptr) steps.report({}, 0);
  return {};
}

}  // namespace ng::ops
