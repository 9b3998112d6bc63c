#include "registry/forms.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

namespace ng::registry {
namespace {

double saved_us(const FusedForm& form, const DeviceInfo& device) {
  return form.saved_launches * kLaunchUs +
         form.saved_bytes / (1e3 * std::max(1, device.memory_gb_per_s));
}

// The same GEMM after a quantiser of BF16, where that could be fused.
std::optional<Fusion> quantising(const GemmProblem& problem) {
  Fusion fusion = problem.fusion == nullptr ? Fusion{} : *problem.fusion;
  if (fusion.input.x.present() || (problem.m > kMostFusedTokens && fusion.experts == nullptr))
    return {};
  fusion.input = {.rows = problem.m,
                  .cols = static_cast<int>(problem.k),
                  .x = {nullptr, NG_BFLOAT16, 0, problem.k, 1},
                  .norm = {},
                  .activation = {},
                  .scaling = problem.x.format.scales_sum() ? Scaling::kRow : Scaling::kGroup,
                  .out = {},
                  .scale = {}};
  return fusion;
}

// What a split of K costs a layer with this GEMM, beyond the best split.
class SplitCosts {
 public:
  SplitCosts(const GemmProblem& plain, const Target& target) {
    const std::optional<Fusion> fusion = quantising(plain);
    if (!fusion) return;
    GemmProblem fused = plain;
    fused.fusion = &*fusion;
    const int capability = target.device->capability;
    for (const Kernel<GemmProblem>& kernel : kernels_for<GemmProblem>()) {
      const KernelInfo& info = kernel.info;
      if (!info.takes.fusion || capability < info.min_capability ||
          capability > info.max_capability)
        continue;
      add(kernel, fused, target, 0);
      add(kernel, plain, target, kLaunchUs);
    }
  }

  // A separate quantiser bounds it.
  double of(const KernelInfo& kernel, const Config& config) const {
    if (least_us_.empty() || kernel.priority != kTunedPriority) return 0;
    const auto found = least_us_.find(config.split);
    return found == least_us_.end() ? kLaunchUs : std::min(found->second - best_us_, kLaunchUs);
  }

 private:
  void add(const Kernel<GemmProblem>& kernel, const GemmProblem& problem, const Target& target,
           double more_us) {
    std::vector<Config> configs;
    configure_kernel(kernel, problem, target, configs);
    for (const Config& config : configs) {
      const double us = config.estimated_us + more_us;
      double& least = least_us_.try_emplace(config.split, us).first->second;
      least = std::min(least, us);
      best_us_ = std::min(best_us_, us);
    }
  }

  std::map<int, double> least_us_;
  double best_us_ = INFINITY;
};

Status plan_plain(const GemmProblem& problem, const SplitCosts& costs, const Request& request,
                  Plan& plan) {
  const auto& kernels = kernels_for<GemmProblem>();
  const auto configure = [&](size_t index, std::vector<Config>& configs) {
    const char* reason = configure_kernel(kernels[index], problem, request.target, configs);
    for (Config& config : configs) config.estimated_us += costs.of(kernels[index].info, config);
    return reason;
  };
  return choose(entries_of(kernels), configure, request, plan);
}

// Or none, where only a fused form can run.
std::optional<int> split_of(const GemmProblem& plain, const SplitCosts& costs, Request request) {
  request.visit = nullptr;
  Plan plan;
  if (!plan_plain(plain, costs, request, plan).ok()) return {};
  return plan.config.split;
}

struct Offer {
  Config config;
  std::optional<size_t> form;
  double saved_us;

  double net_us() const { return config.estimated_us - saved_us; }
};

// One kernel's best offer for each of its configurations, or why it has none.
const char* gather_offers(const Kernel<GemmProblem>& kernel, const GemmForms& forms,
                          const Target& target, std::optional<int> split,
                          std::vector<Offer>& offers) {
  std::vector<Config> configs;
  const auto offer = [&](const GemmProblem& problem, std::optional<size_t> form, double saved) {
    configs.clear();
    if (const char* reason = configure_kernel(kernel, problem, target, configs)) return reason;
    if (form && split) std::erase_if(configs, [&](auto& config) { return config.split != *split; });
    for (const Config& config : configs) {
      const Offer next{config, form, saved};
      const auto rival = std::ranges::find(offers, config.values,
                                           [](const Offer& each) { return each.config.values; });
      if (rival == offers.end()) {
        offers.push_back(next);
      } else if (next.net_us() < rival->net_us()) {
        *rival = next;
      }
    }
    return configs.empty() ? "the GEMM alone would split K otherwise, and give other bits"
                           : nullptr;
  };
  const char* fused_reason = nullptr;
  for (size_t index = 0; index < forms.fused.size(); ++index) {
    const FusedForm& form = forms.fused[index];
    if (refusal_of(kernel.info.takes, form.problem) != nullptr) continue;
    fused_reason = offer(form.problem, index, saved_us(form, *target.device));
  }
  const char* reason = offer(forms.plain, {}, 0);
  if (!offers.empty()) return nullptr;
  return fused_reason != nullptr ? fused_reason : reason;
}

}  // namespace

Status make_plan(const GemmProblem& problem, const Request& request, Plan& plan) {
  return plan_plain(problem, SplitCosts(problem, request.target), request, plan);
}

Status make_plan(const GemmForms& forms, const Request& request, Plan& plan) {
  const auto& kernels = kernels_for<GemmProblem>();
  const SplitCosts costs(forms.plain, request.target);
  const std::optional<int> split = split_of(forms.plain, costs, request);
  double most_saved = 0;
  for (const FusedForm& form : forms.fused) {
    most_saved = std::max(most_saved, saved_us(form, *request.target.device));
  }
  std::vector<std::vector<Offer>> offers(kernels.size());
  const auto configure = [&](size_t index, std::vector<Config>& configs) {
    const char* reason = gather_offers(kernels[index], forms, request.target, split, offers[index]);
    for (const Offer& offer : offers[index]) {
      // The plain offers thus keep the order that they have alone.
      configs.emplace_back(offer.config).estimated_us =
          offer.net_us() + most_saved + costs.of(kernels[index].info, offer.config);
    }
    return reason;
  };
  NG_TRY(choose(entries_of(kernels), configure, request, plan));
  const Offer& chosen = *std::ranges::find(offers[plan.kernel], plan.config.values,
                                           [](const Offer& each) { return each.config.values; });
  plan.config = chosen.config;
  plan.form = chosen.form;
  return {};
}

Status make_plan(const Attempt& attempt, const Request& request, Plan& plan) {
  Request any_form = request;
  any_form.forced.values = {};
  if (make_plan(attempt.problem, any_form, plan).ok()) plan.form = 0;
  return {};
}

}  // namespace ng::registry
