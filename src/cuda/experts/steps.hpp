// The expert layer's steps around its GEMMs, for every GPU from SM80 on.
#pragma once

#include "core/experts_problem.hpp"

namespace ng::portable {

// Defined only in a build with CUDA.
Status sort_slots(const ExpertsProblem& problem, const Launch& launch);
Status activate_rows(const ExpertsProblem& problem, const Launch& launch);
Status combine_rows(const ExpertsProblem& problem, const Launch& launch);
Status pair_rows(const ExpertsProblem& problem, const ExpertAdapters& adapters,
                 const Launch& launch);

}  // namespace ng::portable
