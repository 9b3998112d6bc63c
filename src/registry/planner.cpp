#include "registry/planner.hpp"

#include <algorithm>
#include <string_view>

namespace ng::registry {
namespace {

constexpr std::string_view kLayoutPrefix = "layout: ";

struct Candidate {
  size_t kernel;
  int priority;
  Config config;
};

struct Refusal {
  const KernelInfo* kernel;
  const char* reason;
};

bool is_better(const Candidate& a, const Candidate& b) {
  if (a.priority != b.priority) return a.priority > b.priority;
  return a.config.estimated_us < b.config.estimated_us;
}

// Why a kernel is out whatever the problem, or null.
const char* rule_out(const Entry& entry, const Request& request) {
  const KernelInfo& kernel = *entry.info;
  const int capability = request.target.device->capability;
  if (!competes_for(kernel, request.operation, capability)) {
    return capability == 0 ? "it needs a CUDA device" : "it runs on the CPU";
  }
  if (capability < kernel.min_capability) return "it needs a GPU of a later compute capability";
  if (capability > kernel.max_capability) return "it needs a GPU of an earlier compute capability";
  if (request.must_be_built && !entry.built) return "this build does not hold its code";
  if (request.forced.kernel != nullptr && request.forced.kernel != &kernel) {
    return "another kernel is forced";
  }
  if (request.forced.kernel != nullptr || kernel.withheld == nullptr) return nullptr;
  return kernel.withheld(*request.target.device);
}

struct Survey {
  std::vector<Candidate> candidates;
  std::vector<Refusal> refusals;
};

Survey survey(std::span<const Entry> kernels, const Configure& configure, const Request& request) {
  Survey found;
  std::vector<Config> configs;
  for (size_t index = 0; index < kernels.size(); ++index) {
    const KernelInfo& kernel = *kernels[index].info;
    if (!serves(kernel, request.operation)) continue;
    configs.clear();
    const char* reason = rule_out(kernels[index], request);
    if (reason == nullptr) reason = configure(index, configs);
    if (reason == nullptr && configs.empty()) reason = "it has no configuration for this problem";
    std::erase_if(configs, [&](const Config& config) { return !request.forced.allows(config); });
    if (reason == nullptr && configs.empty()) {
      reason = "none of its configurations for this problem has those parameters";
    }
    if (reason != nullptr) {
      found.refusals.push_back({&kernel, reason});
      continue;
    }
    for (const Config& config : configs)
      found.candidates.push_back({index, kernel.priority, config});
  }
  return found;
}

// The forced kernel's reason, or else that of the most general kernel for this kind of device.
Status no_kernel(std::span<const Refusal> refusals, const Request& request) {
  const int capability = request.target.device->capability;
  const Refusal* last_resort = nullptr;
  for (const Refusal& refusal : refusals) {
    if (refusal.kernel == request.forced.kernel) {
      return unsupported("%s, which cannot run this call: %s", request.forced.origin.c_str(),
                         refusal.reason);
    }
    if (competes_for(*refusal.kernel, request.operation, capability) &&
        (last_resort == nullptr || refusal.kernel->priority < last_resort->kernel->priority)) {
      last_resort = &refusal;
    }
  }
  const std::string device = capability == 0 ? "the CPU"
                                             : format("a GPU of compute capability %d.%d",
                                                      capability / 10, capability % 10);
  const std::string detail =
      last_resort == nullptr
          ? ""
          : format(" (%s: %s)", last_resort->kernel->name.c_str(), last_resort->reason);
  return unsupported("no kernel can run this %s on %s%s", request.operation, device.c_str(),
                     detail.c_str());
}

const char* find_layout_fault(std::span<const Refusal> refusals, int chosen_priority) {
  for (const auto& [kernel, reason] : refusals) {
    if (kernel->priority > chosen_priority && std::string_view(reason).starts_with(kLayoutPrefix)) {
      return reason + kLayoutPrefix.size();
    }
  }
  return nullptr;
}

}  // namespace

Status choose(std::span<const Entry> kernels, const Configure& configure, const Request& request,
              Plan& plan) {
  auto [candidates, refusals] = survey(kernels, configure, request);
  if (request.visit) {
    std::ranges::stable_sort(candidates, is_better);
    for (const auto& [kernel, priority, config] : candidates) {
      request.visit(label_of(*kernels[kernel].info, config).c_str(), config.estimated_us, nullptr);
    }
    for (const auto& [kernel, reason] : refusals) request.visit(kernel->name.c_str(), 0, reason);
  }
  if (candidates.empty()) return no_kernel(refusals, request);
  const Candidate& best = *std::ranges::min_element(candidates, is_better);
  plan = {.kernel = best.kernel,
          .config = best.config,
          .label = label_of(*kernels[best.kernel].info, best.config),
          .layout_fault = find_layout_fault(refusals, best.priority)};
  return {};
}

}  // namespace ng::registry
