#include "cuda/quantize/nvfp4_kernels.hpp"

namespace ng::portable {
namespace {

bool rows_are_aligned(const Nvfp4Problem& problem, Matrix matrix, int bytes) {
  if (problem.rows == 1) matrix.row_stride = 0;
  return has_aligned_rows(matrix, bytes);
}

// A launch, a thread's serial work, and the traffic, which a thread's own set-up slows down.
// Fitted to an H200.
double estimate_us(const Nvfp4Problem& problem, const Target& target, int blocks_each) {
  const double bytes = static_cast<double>(problem.groups * problem.rows * problem.blocks) *
                       (kNvfp4Block * element_bytes(problem.values.dtype) + 9);
  return 1.5 + 0.7 * blocks_each +
         (1.15 + 0.28 / (blocks_each * blocks_each)) * bytes /
             (1e3 * target.device->memory_gb_per_s);
}

const char* configure_vector(const Nvfp4Problem& problem, const Target& target,
                             std::vector<Config>& configs) {
  if (problem.values.dtype == NG_FLOAT8_E4M3) return "it takes no FP8 values";
  if (!rows_are_aligned(problem, problem.values, 16) ||
      !rows_are_aligned(problem, problem.codes, 8)) {
    return "layout: rows should have a stride of 1 along K, and start on multiples of 16 bytes "
           "(values) or 8 bytes (codes)";
  }
  if (problem.groups * problem.visited_rows() * nvfp4_row_threads(problem, 1) > kMaxExtent) {
    return "it counts its blocks in 32 bits";
  }
  for (const int blocks_each : {1, 2, 4}) {
    if (blocks_each > 1 && problem.task == Nvfp4Task::kDequantize) break;
    const double us = estimate_us(problem, target, blocks_each);
    configs.push_back({{blocks_each, 128}, us});
    configs.push_back({{blocks_each, 256}, us + 0.01});
  }
  return nullptr;
}

}  // namespace

std::vector<Kernel<Nvfp4Problem>> nvfp4_kernels() {
  std::vector<Kernel<Nvfp4Problem>> kernels{
      {{.name = "portable_nvfp4_vector",
        .operation = "quantize_nvfp4 dequantize_nvfp4",
        .formats = "fp32, fp16 or bf16 values; nvfp4",
        .requirements = "aligned rows with a stride of 1 along K",
        .tags = "portable",
        .min_capability = 80,
        .max_capability = kAnyLaterCapability,
        .parameters = {"blocks", "threads"}},
       configure_vector,
       {}},
      {{.name = "portable_nvfp4_scalar",
        .operation = kNvfp4Conversions,
        .formats = "fp32, fp16, bf16 or e4m3 values; nvfp4",
        .tags = "portable",
        .min_capability = 80,
        .max_capability = kAnyLaterCapability,
        .priority = kReferencePriority},
       {},
       {}},
  };
#ifdef NG_WITH_CUDA
  kernels[0].launch = nvfp4_vector;
  kernels[1].launch = nvfp4_scalar;
#endif
  return kernels;
}

}  // namespace ng::portable
