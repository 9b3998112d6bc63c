// The choice of a kernel: a pure function of the kernels, the problem and the request.
#pragma once

#include <functional>
#include <optional>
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
  std::optional<size_t> form{};  // An index into GemmForms::fused, if one of those is to run.
};

using Configure = std::function<const char*(size_t kernel, std::vector<Config>& configs)>;

// Takes the highest priority, then the least estimated time, then the first in the table.
Status choose(std::span<const Entry> kernels, const Configure& configure, const Request& request,
              Plan& plan);

template <class Problem>
const char* configure_kernel(const Kernel<Problem>& kernel, const Problem& problem,
                             const Target& target, std::vector<Config>& configs) {
  if constexpr (std::is_same_v<Problem, GemmProblem>) {
    if (const char* reason = refusal_of(kernel.info.takes, problem)) return reason;
  }
  if (kernel.configure) return kernel.configure(problem, target, configs);
  configs.emplace_back();
  return nullptr;
}

template <class Problem>
Status make_plan(const std::vector<Kernel<Problem>>& kernels, const Problem& problem,
                 const Request& request, Plan& plan) {
  const auto configure = [&](size_t kernel, std::vector<Config>& configs) {
    return configure_kernel(kernels[kernel], problem, request.target, configs);
  };
  return choose(entries_of(kernels), configure, request, plan);
}

// Among the kernels of the table.
template <class Problem>
Status make_plan(const Problem& problem, const Request& request, Plan& plan) {
  return make_plan(kernels_for<Problem>(), problem, request, plan);
}

// With few tokens, a configuration is also charged for what its split of K would cost a layer that
// quantises inside the GEMM, which must split alike (forms.hpp).
Status make_plan(const GemmProblem& problem, const Request& request, Plan& plan);

}  // namespace ng::registry
