// The GEMM kernels that run on every GPU from SM80 on.
#pragma once

#include <string>
#include <vector>

#include "core/build.hpp"
#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::portable {

// `architectures` are those of the build, which decide what instructions a GPU's code has.
std::vector<Kernel<GemmProblem>> gemm_kernels(
    const std::string& architectures = built_architectures());

// For operands of any format, strides and alignment. Only builds with CUDA define it.
Status launch_mma_gemm(const GemmProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
