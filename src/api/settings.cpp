// The functions that read and change process-wide settings.
#include "core/settings.hpp"

#include <string>
#include <vector>

#include "api/boundary.hpp"
#include "core/log.hpp"
#include "registry/label.hpp"

using ng::Status;
using ng::api::check_not_null;
using ng::api::guarded;

namespace {

thread_local std::string returned_labels;

}  // namespace

ng_status ng_set_option(int32_t option, int64_t value) {
  return guarded([&] { return ng::set_option(option, value); });
}

ng_status ng_get_option(int32_t option, int64_t* value) {
  return guarded([&] {
    NG_TRY(check_not_null("value", value));
    return ng::get_option(option, *value);
  });
}

ng_status ng_set_forced_kernels(const char* kernels) {
  return guarded([&] {
    NG_TRY(check_not_null("kernels", kernels));
    std::vector<ng::registry::Forced> list;
    NG_TRY(parse_labels(ng::registry::all_kernels(), kernels, ng::kForcedKernelsSetting, list));
    ng::set_forced_kernels(kernels);
    return Status{};
  });
}

const char* ng_get_forced_kernels() {
  guarded([] {
    returned_labels = ng::forced_kernels().labels;
    return Status{};
  });
  return returned_labels.c_str();
}

void ng_set_log_handler(void (*handler)(int32_t level, const char* message), int32_t min_level) {
  ng::set_log_handler(handler, min_level);
  // Only new plans are logged, and to this handler they are all new.
  guarded([] {
    ng::start_plan_epoch();
    return Status{};
  });
}
