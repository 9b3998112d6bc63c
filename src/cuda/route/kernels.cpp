#include "cuda/route/kernels.hpp"

#include <cmath>

namespace ng::portable {
namespace {

// A token takes its longest thread's instructions, or its share of an SM's.
const char* configure(const RouteProblem& problem, const Target& target,
                      std::vector<Config>& configs) {
  const double turns = std::ceil(problem.tokens / static_cast<double>(target.sms()));
  for (const int each : {1, 2, 4}) {
    const int threads = route_threads(problem, each);
    if (threads > kMaxRouteThreads) continue;
    const double shared_us = turns * threads / 32 * (0.03 + 0.01 * each);
    configs.push_back({{each}, 1.6 + 0.1 * each + shared_us});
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
