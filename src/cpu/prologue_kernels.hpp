// The CPU's norm and activations.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/prologue_problem.hpp"

namespace ng::cpu {

// The definition, in plain loops.
void reference_prologue(const PrologueProblem& problem);

std::vector<Kernel<PrologueProblem>> prologue_kernels();

}  // namespace ng::cpu
