// The CPU's matrix products. In both, a row's bits depend neither on other rows nor on `threads`.
#pragma once

#include <cstdint>

#include "core/gemm_problem.hpp"

namespace ng::cpu {

// Plain loops, against which the other kernels can be judged.
void reference_gemm(const GemmProblem& problem, int threads);

// Each includes those before it.
enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();

// For E4M3 operands. The processor must have `instructions`.
void threaded_gemm(const GemmProblem& problem, int threads, InstructionSet instructions);

}  // namespace ng::cpu
