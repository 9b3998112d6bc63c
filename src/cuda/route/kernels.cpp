#include "cuda/route/kernels.hpp"

#include <algorithm>

namespace ng::portable {
namespace {

// All warps score, and one chooses. So wide CTAs suit few tokens, and single warps many.
const char* configure(const RouteProblem& problem, const Target& target,
                      std::vector<Config>& configs) {
  for (int threads = 32; threads <= kMaxRouteThreads; threads *= 2) {
    const int resident = target.sms() * (target.limits_sms() ? 1 : kMaxRouteThreads / threads);
    const int64_t turns = ceil_div(int64_t{problem.tokens}, resident);
    const double token_us = 1 + 0.4 * ceil_div(problem.cols(), threads);
    configs.push_back({{threads}, 1 + static_cast<double>(turns) * token_us});
    if (threads >= problem.cols()) break;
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
                 .parameters = {"threads"}};
  kernel.configure = configure;
#ifdef NG_WITH_CUDA
  kernel.launch = launch_route;
#endif
  return {kernel};
}

}  // namespace ng::portable
