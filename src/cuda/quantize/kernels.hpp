// The FP8 and NVFP4 conversions of every GPU from SM80 on.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/nvfp4_problem.hpp"
#include "cuda/quantize/teams.hpp"

namespace ng::portable {

std::vector<Kernel<QuantProblem>> quant_kernels();

// A configuration's values. The kernels that sweep over pieces of rows have only the first.
enum QuantParameter : uint8_t {
  kQuantVector,   // 1 moves whole chunks; 0 moves single elements, and takes any layout.
  kQuantChunks,   // The chunks that a thread holds in registers.
  kQuantThreads,  // Of a CTA.
};

// What a thread holds at once when it moves single elements, and when a tile takes several rounds.
inline constexpr int kScalarChunks = 2;
constexpr int round_chunks(ng_dtype dtype) { return 16 / element_bytes(dtype); }

inline constexpr int kSweepChunks = 4;
inline constexpr int kSweepThreads = 256;
inline constexpr int kMaxPartials = 1024;  // CTAs that each leave an amax in scratch.

// Defined only in a build with CUDA.
Status quantize_tiles(const QuantProblem& problem, const Config& config, const Launch& launch);
Status quantize_tensor(const QuantProblem& problem, const Config& config, const Launch& launch);
Status dequantize(const QuantProblem& problem, const Config& config, const Launch& launch);

std::vector<Kernel<Nvfp4Problem>> nvfp4_kernels();

// The vector kernel's parameters: the blocks of 16 elements for each thread, and a CTA's threads.
enum Nvfp4Parameter : uint8_t { kNvfp4BlocksEach, kNvfp4Threads };

// The threads that share a row, each with blocks this far apart. Whole tiles of scales lie between
// a thread's blocks, so their addresses are evenly spaced in every layout.
constexpr int64_t nvfp4_row_threads(const Nvfp4Problem& problem, int blocks_each) {
  return round_up(ceil_div(problem.blocks, blocks_each), 4);
}

Status nvfp4_vector(const Nvfp4Problem& problem, const Config& config, const Launch& launch);
Status nvfp4_scalar(const Nvfp4Problem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
