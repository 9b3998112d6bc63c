#include "cuda/route/kernels.hpp"

#include <cmath>

namespace ng::portable {
namespace {

// A thread's experts take their time in turn, and so do an SM's warps. The figures are an H200's.
const char* configure(const RouteProblem& problem, const Target& target,
                      std::vector<Config>& configs) {
  const double turns = std::ceil(problem.tokens / static_cast<double>(target.sms()));
  const double expert_us = 0.08 + (problem.selection_bias.present() ? 0.07 : 0) +
                           (problem.top_groups < problem.groups ? 0.3 : 0);
  for (const int each : {1, 2, 4}) {
    const int threads = route_threads(problem, each);
    if (threads > kMaxRouteThreads) continue;
    const double warps_us = (turns - 0.5) * threads / 32 * (0.04 + 0.015 * each);
    configs.push_back({{each}, 1.5 + each * expert_us + warps_us});
    if (threads == 32) break;
  }
  return nullptr;
}

}  // namespace

std::vector<Kernel<RouteProblem>> route_kernels() {
  Kernel<RouteProblem> kernel;
  kernel.info = {.name = "portable_route",
                 .operation = kRoute,
                 .formats = "fp32, fp16 or bf16 logits",
                 .requirements = "none",
                 .tags = "portable batch_invariant",
                 .min_capability = 80,
                 .max_capability = kAnyLaterCapability,
                 .parameters = {"experts"}};
  kernel.configure = configure;
#ifdef NG_WITH_CUDA
  kernel.launch = launch_route;
#endif
  return {kernel};
}

}  // namespace ng::portable
