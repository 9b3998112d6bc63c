#include "cpu/nvfp4_kernels.hpp"

#include <algorithm>
#include <array>

#include "core/nvfp4_arithmetic.hpp"
#include "cpu/levels.hpp"
#include "cpu/parallel.hpp"

namespace ng::cpu {
namespace {

constexpr int kBlocksPerTask = 2048;
constexpr int kRunBlocks = 32;  // Each step is a loop over this many blocks, so that it vectorises.

// Calls `body(group, row)` for every visited row.
template <class Body>
void for_each_row(const Nvfp4Problem& problem, int threads, const Body& body) {
  const int64_t rows = problem.visited_rows();
  const int64_t all_rows = problem.groups * rows;
  const int64_t each = ceil_div(int64_t{kBlocksPerTask}, problem.blocks);
  parallel_for(ceil_div(all_rows, each), threads, [&](int64_t task) {
    for (int64_t index = task * each; index < std::min(all_rows, (task + 1) * each); ++index) {
      body(index / rows, index % rows);
    }
  });
}

void visit_from(const Nvfp4Problem& problem, int64_t group, int64_t row, int64_t first) {
  for (int64_t block = first; block < problem.visited_blocks(); ++block) {
    visit_block(problem, group, row, block);
  }
}

Status launch_reference(const Nvfp4Problem& problem, const Config& /*config*/,
                        const Launch& launch) {
  for_each_row(problem, launch.cpu_threads,
               [&](int64_t group, int64_t row) { visit_from(problem, group, row, 0); });
  return {};
}

void widen(ng_dtype dtype, const void* from, int count, float* to) {
  const auto* halves = static_cast<const uint16_t*>(from);
  if (dtype == NG_FLOAT32) std::copy_n(static_cast<const float*>(from), count, to);
  if (dtype == NG_FLOAT16) std::transform(halves, halves + count, to, f16_to_float);
  if (dtype == NG_BFLOAT16) std::transform(halves, halves + count, to, bf16_to_float);
}

void quantize_run(const Nvfp4Problem& problem, int64_t group, int64_t row, int64_t first) {
  const auto blocks = static_cast<int>(std::min<int64_t>(kRunBlocks, problem.blocks - first));
  const Matrix& from = problem.values;
  const int64_t offset = from.offset(group, row, first * kNvfp4Block) * element_bytes(from.dtype);
  std::array<float, size_t{kRunBlocks} * kNvfp4Block> values;
  widen(from.dtype, static_cast<const char*>(from.data) + offset, blocks * kNvfp4Block,
        values.data());

  std::array<uint32_t, kRunBlocks> amax{};
  for (int block = 0; block < blocks; ++block) {
    uint32_t largest = 0;
#pragma GCC unroll 1  // Unrolled, it is no longer recognised as a reduction.
    for (int i = 0; i < kNvfp4Block; ++i) {
      largest = std::max(largest, magnitude_bits(values[block * kNvfp4Block + i]));
    }
    amax[block] = largest;
  }
  const Nvfp4Scaler scaler(problem.global_scale_of(group, row));
  std::array<uint8_t, kRunBlocks> scales;
  std::array<float, kRunBlocks> factors;
  for (int block = 0; block < kRunBlocks; ++block) {
    scales[block] = scaler.scale(amax[block]);
    factors[block] = scaler.factor(scales[block]);
  }

  std::array<uint32_t, values.size()> nibbles;
  for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 1
    for (int i = 0; i < kNvfp4Block; ++i) {
      const int at = block * kNvfp4Block + i;
      nibbles[at] = scaled_to_e2m1(values[at], factors[block]);
    }
    *problem.scale_of(group, row, first + block) = scales[block];
  }
  auto* codes = problem.codes.at<uint8_t>(group, row, first * kNvfp4Block / 2);
  for (size_t i = 0; i < static_cast<size_t>(blocks) * kNvfp4Block / 2; ++i) {
    codes[i] = static_cast<uint8_t>(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
  }
}

const char* configure_quantize(const Nvfp4Problem& problem, const Target& /*target*/,
                               std::vector<Config>& configs) {
  if (problem.values.dtype == NG_FLOAT8_E4M3) return "it takes no FP8 values";
  if (problem.values.col_stride != 1 || problem.codes.col_stride != 1) {
    return "it needs a stride of 1 along K";
  }
  add_levels(configs);
  return nullptr;
}

Status launch_quantize(const Nvfp4Problem& problem, const Config& config, const Launch& launch) {
  for_each_row(problem, launch.cpu_threads, [&](int64_t group, int64_t row) {
    const int64_t filled = row < problem.rows ? problem.blocks : 0;
    with_level(level_of(config), [&](auto /*lanes*/) {
      for (int64_t first = 0; first < filled; first += kRunBlocks) {
        quantize_run(problem, group, row, first);
      }
    });
    visit_from(problem, group, row, filled);
  });
  return {};
}

}  // namespace

std::vector<Kernel<Nvfp4Problem>> nvfp4_kernels() {
  return {
      {{.name = "cpu_nvfp4_quantize",
        .operation = kQuantizeNvfp4,
        .formats = "fp32, fp16 or bf16 values; nvfp4",
        .requirements = "a stride of 1 along K",
        .tags = "threaded",
        .parameters = {kLevelParameter}},
       configure_quantize,
       launch_quantize},
      {{.name = "cpu_nvfp4_reference",
        .operation = kNvfp4Conversions,
        .formats = "fp32, fp16, bf16 or e4m3 values; nvfp4",
        .tags = "reference threaded",
        .priority = kReferencePriority},
       {},
       launch_reference},
  };
}

}  // namespace ng::cpu
