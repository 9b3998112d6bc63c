// The one argument of the NVFP4 tile loop.
#pragma once

#include "cuda/sm90/common/params.cuh"
#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_tile/layout.hpp"

namespace ng::sm90::nvfp4 {

// The loop applies alpha itself, so that of `problem` is 1.
struct LoopParams : Params {
  Operand w;
  Epilogue epilogue;  // The caller's.
  bool swapped;       // `problem` is the transpose of the caller's, but for the output.
};

// `design` indexes kDesigns.
Status launch_loop(size_t design, const LoopParams& params, const Launch& launch);

// Writes `layers` matrices of NVFP4 tokens to `wide` as permuted FP16, in rows of whole stages.
Status widen_tokens(const GemmProblem& problem, int64_t layers, void* wide, const Launch& launch);

}  // namespace ng::sm90::nvfp4
