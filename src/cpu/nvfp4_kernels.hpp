// The NVFP4 conversions on the CPU.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/nvfp4_problem.hpp"

namespace ng::cpu {

std::vector<Kernel<Nvfp4Problem>> nvfp4_kernels();

}  // namespace ng::cpu
