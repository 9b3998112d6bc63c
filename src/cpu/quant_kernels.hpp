// The quantisers and dequantisers of the CPU.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/quant_problem.hpp"

namespace ng::cpu {

std::vector<Kernel<QuantProblem>> quant_kernels();

Status quantize_reference(const QuantProblem& problem, const Config& config, const Launch& launch);
Status quantize_threaded(const QuantProblem& problem, const Config& config, const Launch& launch);
Status dequantize_reference(const QuantProblem& problem, const Config& config,
                            const Launch& launch);
Status dequantize_threaded(const QuantProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::cpu
