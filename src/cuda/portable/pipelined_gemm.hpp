// The launches of the pipelined GEMM, which only builds with CUDA define.
#pragma once

#include <span>

#include "cuda/portable/pipelined_plan.hpp"

namespace ng::portable {

Status launch_pipelined_gemm(const GemmProblem& problem, const Tuning& tuning,
                             const Launch& launch);

// The pass before it, which does either or both of these: writes E4M3 or NVFP4 activations to
// `wide` as the decoders' FP16, if the variant wants them so, and lowers the flags.
Status launch_prepare(const GemmProblem& problem, const Matrix& wide, const Variant& variant,
                      std::span<uint32_t> flags, const Launch& launch);

// The pass after it: adds the parts of a split in their order, and writes the output.
Status launch_add_parts(const GemmProblem& problem, const float* parts, int split,
                        const Launch& launch);

}  // namespace ng::portable
