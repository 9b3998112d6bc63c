// The NVFP4 conversions on any GPU.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/nvfp4_problem.hpp"

namespace ng::portable {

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
