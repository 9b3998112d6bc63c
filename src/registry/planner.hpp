// The choice of a kernel: a pure function of the kernels, the problem and the request.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "registry/label.hpp"
#include "registry/table.hpp"

namespace ng::registry {

struct Request {
  const char* operation = "";
  Target target;
  bool must_be_built = true;  // False for a device that is only described.
  Forced forced{};
  // Optional. Hears of the configurations that can run, best first, and then of the refusals.
  std::function<void(const char* label, double estimated_us, const char* refusal)> visit{};
};

struct Plan {
  size_t kernel = 0;  // An index into the kernels that were offered.
  Config config;
  std::string label;
  // Set if other strides or alignment would have allowed a kernel of higher priority.
  const char* layout_fault = nullptr;
};

using Configure = std::function<const char*(size_t kernel, std::vector<Config>& configs)>;

// Takes the highest priority, then the least estimated time, then the first in the table.
Status choose(std::span<const Entry> kernels, const Configure& configure, const Request& request,
              Plan& plan);

template <class Problem>
Status make_plan(const std::vector<Kernel<Problem>>& kernels, const Problem& problem,
                 const Request& request, Plan& plan) {
  const auto configure = [&](size_t kernel, std::vector<Config>& configs) -> const char* {
    if constexpr (std::is_same_v<Problem, GemmProblem>) {
      if (const char* reason = refusal_of(kernels[kernel].info.takes, problem)) return reason;
    }
    if (kernels[kernel].configure)
      return kernels[kernel].configure(problem, request.target, configs);
    configs.emplace_back();
    return nullptr;
  };
  return choose(entries_of(kernels), configure, request, plan);
}

}  // namespace ng::registry
