#include "cuda/quantize/kernels.hpp"

#include <utility>

namespace ng::portable {
namespace {

bool rows_are_aligned(const auto& problem, Matrix matrix, int bytes) {
  if (problem.rows == 1) matrix.row_stride = 0;
  return has_aligned_rows(matrix, bytes);
}

bool moves_whole_chunks(const QuantProblem& problem) {
  const auto aligned = [&](Matrix matrix) {
    if (problem.groups == 1) matrix.group_stride = 0;
    return rows_are_aligned(problem, matrix, std::min(kChunk * element_bytes(matrix.dtype), 16));
  };
  return problem.cols % kChunk == 0 && aligned(problem.values) && aligned(problem.codes);
}

// A launch, a thread's serial work, and the traffic. A thread with few bytes spends its time on
// addresses and scales, and one with very many leaves room for too few CTAs to hide their pauses.
double estimate_us(const QuantProblem& problem, const Target& target, bool vector, int chunks) {
  const int value_bytes = element_bytes(problem.values.dtype);
  const double bytes =
      static_cast<double>(problem.groups * problem.rows * problem.cols) * (value_bytes + 1);
  const double in_flight = chunks * kChunk * value_bytes;
  const double slowdown = 1 + 24 / in_flight + in_flight / 1024;
  const double us =
      1.5 + 0.05 * chunks + slowdown * bytes / (1e3 * std::max(1, target.device->memory_gb_per_s));
  return vector ? us : 3 * us;
}

const char* configure_tiles(const QuantProblem& problem, const Target& target,
                            std::vector<Config>& configs) {
  if (problem.granularity == NG_PER_TENSOR) return "takes no scale per tensor";
  const QuantTiles tiles = scale_tiles(problem);
  const auto add = [&](bool vector, int chunks) {
    const int team = form_teams(tiles, chunks).size();
    // A team of fewer than four stores less than a 32-byte sector at a time.
    const double us = estimate_us(problem, target, vector, chunks) * (team < 4 ? 1.25 : 1);
    configs.push_back({{vector ? 1 : 0, chunks, team > 32 ? team : 128}, us});
    if (vector && team <= 32) configs.push_back({{1, chunks, 256}, us + 0.01});
  };
  if (moves_whole_chunks(problem)) {
    for (const int chunks : {1, 2, 4, 8}) {
      const Teams teams = form_teams(tiles, chunks);
      const bool fits = teams.chunks_each() <= chunks;
      const bool useful = chunks == 1 || teams.size() > 1;
      if (useful && (fits || chunks == round_chunks(problem.values.dtype))) add(true, chunks);
    }
  }
  add(false, kScalarChunks);
  return nullptr;
}

const char* configure_sweep(const QuantProblem& problem, const Target& target,
                            std::vector<Config>& configs) {
  for (const bool vector : {true, false}) {
    if (vector && !moves_whole_chunks(problem)) continue;
    configs.push_back({{vector ? 1 : 0}, estimate_us(problem, target, vector, kSweepChunks)});
  }
  return nullptr;
}

const char* configure_tensor(const QuantProblem& problem, const Target& target,
                             std::vector<Config>& configs) {
  if (problem.granularity != NG_PER_TENSOR) return "takes only a scale per tensor";
  const size_t first = configs.size();
  configure_sweep(problem, target, configs);
  if (problem.rule == NG_SCALE_GIVEN) return nullptr;
  for (size_t index = first; index < configs.size(); ++index) {
    configs[index].estimated_us *= 2;
    configs[index].scratch_bytes = kMaxPartials * sizeof(uint32_t);
  }
  return nullptr;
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

KernelInfo describe(const char* name, const char* operation, const char* formats,
                    const char* requirements, std::vector<const char*> parameters) {
  return {.name = name,
          .operation = operation,
          .formats = formats,
          .requirements = requirements,
          .tags = "portable",
          .min_capability = 80,
          .max_capability = kAnyLaterCapability,
          .parameters = std::move(parameters)};
}

}  // namespace

std::vector<Kernel<QuantProblem>> quant_kernels() {
  const char* const formats = "fp32, fp16 or bf16 values; e4m3 codes; fp32 scales";
  std::vector<Kernel<QuantProblem>> kernels(3);
  kernels[0].info = describe("portable_quantize_tiles", kQuantizeFp8, formats,
                             "scales per block, group or row", {"vector", "chunks", "threads"});
  kernels[1].info =
      describe("portable_quantize_tensor", kQuantizeFp8, formats, "a scale per tensor", {"vector"});
  kernels[2].info = describe("portable_dequantize", kDequantizeFp8, formats, "", {"vector"});
  kernels[0].configure = configure_tiles;
  kernels[1].configure = configure_tensor;
  kernels[2].configure = configure_sweep;
#ifdef NG_WITH_CUDA
  kernels[0].launch = quantize_tiles;
  kernels[1].launch = quantize_tensor;
  kernels[2].launch = dequantize;
#endif
  return kernels;
}

std::vector<Kernel<Nvfp4Problem>> nvfp4_kernels() {
  std::vector<Kernel<Nvfp4Problem>> kernels(2);
  kernels[0].info = describe("portable_nvfp4_vector", "quantize_nvfp4 dequantize_nvfp4",
                             "fp32, fp16 or bf16 values; nvfp4",
                             "aligned rows with a stride of 1 along K", {"blocks", "threads"});
  kernels[0].configure = configure_vector;
  kernels[1].info = describe("portable_nvfp4_scalar", kNvfp4Conversions,
                             "fp32, fp16, bf16 or e4m3 values; nvfp4", "", {});
  kernels[1].info.priority = kReferencePriority;
#ifdef NG_WITH_CUDA
  kernels[0].launch = nvfp4_vector;
  kernels[1].launch = nvfp4_scalar;
#endif
  return kernels;
}

}  // namespace ng::portable
