#include "registry/forms.hpp"

#include <algorithm>
#include <optional>

namespace ng::registry {
namespace {

// A short kernel between two others, under PDL on an H200.
constexpr double kLaunchUs = 1.5;

double saved_us(const FusedForm& form, const DeviceInfo& device) {
  return form.saved_launches * kLaunchUs +
         form.saved_bytes / (1e3 * std::max(1, device.memory_gb_per_s));
}

// Fused kernels do not split K, so they have the plain GEMM's bits only where that does not.
bool splits(const GemmProblem& plain, Request request) {
  request.visit = nullptr;
  Plan plan;
  return make_plan(plain, request, plan).ok() && plan.config.split != 1;
}

}  // namespace

Status make_plan(const GemmForms& forms, const Request& request, Plan& plan) {
  const auto& kernels = kernels_for<GemmProblem>();
  const DeviceInfo& device = *request.target.device;
  std::vector<std::optional<size_t>> taken(kernels.size());
  const bool is_split = splits(forms.plain, request);
  const auto configure_form = [&](size_t index, std::vector<Config>& configs) -> const char* {
    const Kernel<GemmProblem>& kernel = kernels[index];
    const char* fused_reason = nullptr;
    for (size_t form = 0; form < forms.fused.size(); ++form) {
      const GemmProblem& problem = forms.fused[form].problem;
      if (refusal_of(kernel.info.takes, problem) != nullptr) continue;
      fused_reason = is_split ? "the GEMM alone would split K, and give other bits"
                              : configure_kernel(kernel, problem, request.target, configs);
      if (fused_reason == nullptr && !configs.empty()) {
        taken[index] = form;
        return nullptr;
      }
      configs.clear();
    }
    const char* reason = configure_kernel(kernel, forms.plain, request.target, configs);
    return reason != nullptr && fused_reason != nullptr ? fused_reason : reason;
  };

  double most_saved = 0;
  for (const FusedForm& form : forms.fused)
    most_saved = std::max(most_saved, saved_us(form, device));
  const auto left_us = [&](const std::optional<size_t>& form) {
    return most_saved - (form ? saved_us(forms.fused[*form], device) : 0);
  };
  const auto configure = [&](size_t index, std::vector<Config>& configs) {
    const char* reason = configure_form(index, configs);
    for (Config& config : configs) config.estimated_us += left_us(taken[index]);
    return reason;
  };
  NG_TRY(choose(entries_of(kernels), configure, request, plan));
  plan.form = taken[plan.kernel];
  plan.config.estimated_us -= left_us(plan.form);
  return {};
}

}  // namespace ng::registry
