#include "cuda/prologue/kernels.hpp"

#include <algorithm>

namespace ng::portable {
namespace {

bool moves_whole_chunks(const PrologueProblem& problem) {
  const auto aligned = [](const Matrix& matrix) {
    return !matrix.present() ||
           has_aligned_rows(matrix, std::min(kChunk * element_bytes(matrix.dtype), 16));
  };
  const Norm& norm = problem.norm;
  return aligned(problem.x) && aligned(problem.out) && aligned(norm.weight) &&
         aligned(norm.residual) && aligned(norm.sum);
}

// A launch, a thread's serial work, and the traffic, which a thread with one chunk slows down by
// the time that it spends on addresses and scales.
double estimate_us(const PrologueProblem& problem, const Target& target, int chunks) {
  const int values = problem.is_norm() ? (problem.norm.sum.present() ? 3 : 1) : 2;
  const double bytes = static_cast<double>(problem.rows * problem.cols) *
                       (2 * values + element_bytes(problem.out.dtype));
  return 1.5 + 0.15 * chunks +
         (1 + 0.5 / chunks) * bytes / (1e3 * std::max(1, target.device->memory_gb_per_s));
}

const char* configure_vector(const PrologueProblem& problem, const Target& target,
                             std::vector<Config>& configs) {
  const ng_dtype dtype = problem.x.dtype;
  const ng_dtype weight = problem.is_norm() ? problem.norm.weight.dtype : dtype;
  if (dtype == NG_FLOAT32) return "it takes only 16-bit values";
  if (weight != dtype && weight != NG_FLOAT32) return "it takes no weight of another 16-bit dtype";
  if (problem.scaling == Scaling::kNone && problem.out.dtype != dtype) {
    return "it does not change the dtype";
  }
  if (problem.cols == 0 || problem.cols % kChunk != 0) return "K should be a multiple of 8";
  if (!moves_whole_chunks(problem)) {
    return "layout: rows should have a stride of 1 along K, and start on multiples of 16 bytes "
           "(values) or 8 bytes (codes)";
  }
  const int tiles = ceil_div(problem.cols, kPrologueTile);
  if (problem.rows * tiles > 1 << 30) return "it counts its tiles in 32 bits";

  const int most_threads =
      max_row_threads(!problem.is_norm() && !is_plain_swiglu(problem.activation));
  const size_t first = configs.size();
  for (const int chunks : {1, 4}) {
    // A thread's chunks share a scale.
    if (chunks > 1 && problem.scaling == Scaling::kGroup && problem.group_shift != 7) break;
    const double us = estimate_us(problem, target, chunks);
    if (!needs_whole_rows(problem.is_norm(), problem.scaling)) {
      configs.push_back({{chunks, 128}, us});
      configs.push_back({{chunks, kMaxDealtThreads}, us + 0.01});
    } else if (tiles <= most_threads / team_size(chunks)) {
      configs.push_back({{chunks, round_up(tiles * team_size(chunks), 32)}, us});
    }
  }
  return configs.size() > first ? nullptr : "a row should fit in the registers of a CTA";
}

}  // namespace

std::vector<Kernel<PrologueProblem>> prologue_kernels() {
  const KernelInfo scalar{.name = "portable_prologue_scalar",
                          .operation = kPrologues,
                          .formats = "fp32, fp16 or bf16 values; those or e4m3 results",
                          .tags = "portable",
                          .min_capability = 80,
                          .max_capability = kAnyLaterCapability,
                          .priority = kReferencePriority};
  std::vector<Kernel<PrologueProblem>> kernels(2);
  kernels[0].info = kernels[1].info = scalar;
  KernelInfo& vector = kernels[0].info;
  vector.name = "portable_prologue_vector";
  vector.formats = "fp16 or bf16 values; those or e4m3 results";
  vector.requirements = "aligned rows with a stride of 1 along K";
  vector.priority = kPortablePriority;
  vector.parameters = {"chunks", "threads"};
  kernels[0].configure = configure_vector;
#ifdef NG_WITH_CUDA
  kernels[0].launch = [](const PrologueProblem& problem, const auto& config, const auto& launch) {
    return (problem.is_norm() ? vector_norm : vector_activation)(problem, config, launch);
  };
  kernels[1].launch = scalar_prologue;
#endif
  return kernels;
}

}  // namespace ng::portable
