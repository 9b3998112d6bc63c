// The one argument of the 4-bit tile loop.
#pragma once

#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_tile/layout.hpp"

namespace ng::sm90::w4 {

struct LoopParams : Params {
  MappedOperand w;
  bool swapped;  // `problem` is the transpose of the caller's, but for the epilogue.
};

// Writes `layers` matrices of NVFP4 tokens to `wide` as permuted FP16, in rows of whole stages.
Status widen_tokens(const GemmProblem& problem, int64_t layers, void* wide, const Launch& launch);

}  // namespace ng::sm90::w4
