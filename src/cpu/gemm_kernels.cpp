#include "cpu/gemm_kernels.hpp"

#include "cpu/gemm.hpp"
#include "cpu/gemm_tile.hpp"

namespace ng::cpu {
namespace {

Status launch_reference(const GemmProblem& problem, const Config& /*config*/,
                        const Launch& launch) {
  reference_gemm(problem, launch.cpu_threads);
  return {};
}

// Best first. The two loops sum in different orders, so batch-invariant mode keeps to the one that
// is tolerable at any size.
std::vector<Loop> loops_for(const GemmProblem& problem, const Options& options) {
  if (options.batch_invariant) return {Loop::kStream};
  if (problem.grouping.present()) return {Loop::kByRows, Loop::kStream, Loop::kBlocked};
  if (problem.m <= kMaxStreamRows) return {Loop::kStream, Loop::kBlocked};
  return {Loop::kBlocked, Loop::kStream};
}

const char* configure_threaded(const GemmProblem& problem, const Target& target,
                               std::vector<Config>& configs) {
  const Level highest = takes(Level::kAmx, problem) ? Level::kAmx : Level::kAvx512;
  for (const Loop loop : loops_for(problem, target.options)) {
    const size_t first = configs.size();
    add_levels(configs, loop == Loop::kStream ? Level::kAvx512 : highest);
    for (size_t i = first; i < configs.size(); ++i) configs[i].values[1] = static_cast<int>(loop);
  }
  std::erase_if(configs, [&](const Config& config) { return !takes(level_of(config), problem); });
  return nullptr;
}

Status launch_threaded(const GemmProblem& problem, const Config& config, const Launch& launch) {
  threaded_gemm(problem, launch.cpu_threads, level_of(config), static_cast<Loop>(config.values[1]));
  return {};
}

KernelInfo gemm_info(const char* name, const char* tags, int priority) {
  return {.name = name,
          .operation = kEveryGemm,
          .formats = "all",
          .requirements = "none",
          .tags = tags,
          .priority = priority,
          .takes = {every_format(), every_format(), every_grouping()}};
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  KernelInfo threaded = gemm_info("cpu_threaded", "batch_invariant", kPortablePriority);
  threaded.parameters = {kLevelParameter, "loop"};
  KernelInfo reference =
      gemm_info("cpu_reference", "reference batch_invariant", kReferencePriority);
  reference.takes.gatings = {Scaling::kNone, Scaling::kGroup, Scaling::kGiven};
  reference.takes.gather = true;
  return {{threaded, configure_threaded, launch_threaded}, {reference, {}, launch_reference}};
}

}  // namespace ng::cpu
