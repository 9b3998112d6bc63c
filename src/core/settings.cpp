#include "core/settings.hpp"

#include <array>
#include <atomic>
#include <cinttypes>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace ng {
namespace {

struct OptionRule {
  const char* name;
  int32_t max;
  const char* variable = nullptr;  // A switch in the environment that gives the first value.
  int32_t unset = 0;
};

// Indexed by ng_option.
constexpr std::array kRules{
    OptionRule{"num_sms", INT32_MAX},
    OptionRule{"dependent_launch", NG_AUTO, nullptr, NG_AUTO},
    OptionRule{"constant_weights", 1},
    OptionRule{"batch_invariant", 1, "NARROWGEMM_BATCH_INVARIANT"},
    OptionRule{"allow_fast_accumulation", 1, "NARROWGEMM_ALLOW_FAST_ACCUMULATION", 1},
};

constexpr const char* kKernelVariable = "NARROWGEMM_KERNEL";
constexpr int32_t kBadValue = -1;

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int32_t parse_switch(const std::string& text, int32_t unset) {
  if (text.empty()) return unset;
  if (text == "0") return 0;
  return text == "1" ? 1 : kBadValue;
}

struct Settings {
  Settings() {
    for (size_t i = 0; i < kRules.size(); ++i) {
      if (kRules[i].variable != nullptr) texts[i] = environment(kRules[i].variable);
      options[i] = parse_switch(texts[i], kRules[i].unset);
    }
  }

  std::array<std::string, kRules.size()> texts;  // As the environment gave them.
  std::array<std::atomic<int32_t>, kRules.size()> options{};
  std::atomic<uint64_t> epoch{0};
  std::mutex mutex;  // Guards `forced`.
  ForcedKernels forced{environment(kKernelVariable), kKernelVariable};
};

// Never destroyed, because other threads may still call while the process exits.
Settings& settings() {
  static auto* const instance = new Settings;
  return *instance;
}

Status check_known(int32_t option) {
  if (option >= 0 && std::cmp_less(option, kRules.size())) return {};
  return invalid_argument("option is %d; it should be an ng_option, from 0 to %zu", option,
                          kRules.size() - 1);
}

Status check_switch(const char* name, int32_t value, ng_switch last) {
  if (value >= NG_OFF && value <= last) return {};
  return invalid_argument("%s is %d; it should be an ng_switch, from %d to %d", name, value, NG_OFF,
                          last);
}

Status bad_environment(int32_t option) {
  return invalid_argument("%s is \"%s\"; it should be 0 or 1", kRules[option].variable,
                          settings().texts[option].c_str());
}

}  // namespace

Status set_option(int32_t option, int64_t value) {
  NG_TRY(check_known(option));
  const OptionRule& rule = kRules[option];
  if (value < 0 || value > rule.max) {
    return invalid_argument("%s is %" PRId64 "; it should be from 0 to %d", rule.name, value,
                            rule.max);
  }
  settings().options[option] = static_cast<int32_t>(value);
  return {};
}

Status get_option(int32_t option, int64_t& value) {
  NG_TRY(check_known(option));
  const int32_t stored = settings().options[option];
  if (stored == kBadValue) return bad_environment(option);
  value = stored;
  return {};
}

Status options_of(const ng_call& call, Options& options) {
  NG_TRY(check_switch("dependent_launch", call.dependent_launch, NG_AUTO));
  NG_TRY(check_switch("constant_weights", call.constant_weights, NG_ON));
  if (call.num_sms < 0) {
    return invalid_argument("num_sms is %d; it should be 0 or more", call.num_sms);
  }
  const auto& values = settings().options;
  const int32_t batch_invariant = values[NG_OPTION_BATCH_INVARIANT];
  if (batch_invariant == kBadValue) return bad_environment(NG_OPTION_BATCH_INVARIANT);
  const auto either = [&](int32_t given, ng_option option) {
    return given != NG_INHERIT ? given : values[option].load();
  };
  const int32_t dependent_launch = either(call.dependent_launch, NG_OPTION_DEPENDENT_LAUNCH);
  options = {.num_sms = either(call.num_sms, NG_OPTION_NUM_SMS),
             .dependent_launch = dependent_launch >= NG_ON,
             .constant_weights = either(call.constant_weights, NG_OPTION_CONSTANT_WEIGHTS) == NG_ON,
             .batch_invariant = batch_invariant != 0 || call.batch_invariant != 0,
             .any_neighbour = dependent_launch == NG_ON};
  return {};
}

ForcedKernels forced_kernels() {
  const std::scoped_lock lock(settings().mutex);
  return settings().forced;
}

void set_forced_kernels(const char* labels) {
  const std::scoped_lock lock(settings().mutex);
  if (settings().forced.labels == labels) return;
  settings().forced = {labels, kForcedKernelsSetting};
  start_plan_epoch();
}

uint64_t plan_epoch() { return settings().epoch; }

void start_plan_epoch() { ++settings().epoch; }

}  // namespace ng
