// The CPU's matrix products. In both, no bit depends on `threads`, which is at least 1.
#pragma once

#include <cstdint>

#include "core/gemm_problem.hpp"
#include "cpu/levels.hpp"

namespace ng::cpu {

// Plain loops, against which the other kernels can be judged.
void reference_gemm(const GemmProblem& problem, int threads);

// Under either single loop, a row's bits do not depend on the other rows.
enum class Loop : uint8_t { kByRows = 0, kStream = 1, kBlocked = 2 };

// The levels that multiply in BF16 take only formats that are exact in it. They flush subnormals,
// which narrow codes never lead to. AMX also watches BF16 tokens for values that might.
bool takes(Level level, const GemmProblem& problem);

// The processor must have `level`, and that must take the problem.
void threaded_gemm(const GemmProblem& problem, int threads, Level level, Loop loop);

}  // namespace ng::cpu
