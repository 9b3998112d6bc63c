#include "cpu/gemm_kernels.hpp"

#include "cpu/gemm.hpp"

namespace ng::cpu {
namespace {

Status launch_reference(const GemmProblem& problem, const Config& /*config*/,
                        const Launch& launch) {
  reference_gemm(problem, launch.cpu_threads);
  return {};
}

Status launch_threaded(const GemmProblem& problem, const Config& /*config*/, const Launch& launch) {
  threaded_gemm(problem, launch.cpu_threads, best_instruction_set());
  return {};
}

KernelInfo block_gemm_info(const char* name, const char* tags, int priority) {
  return {.name = name,
          .operation = "fp8_block_gemm",
          .formats = "e4m3 x e4m3, block scales",
          .requirements = "none",
          .tags = tags,
          .priority = priority};
}

}  // namespace

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  return {
      {block_gemm_info("cpu_threaded", "batch_invariant", kPortablePriority), {}, launch_threaded},
      {block_gemm_info("cpu_reference", "reference batch_invariant", kReferencePriority),
       {},
       launch_reference},
  };
}

}  // namespace ng::cpu
