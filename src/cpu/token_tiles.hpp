// The first step of every CPU GEMM.
#pragma once

#include <vector>

#include "core/gemm_problem.hpp"
#include "core/token_tile.hpp"

namespace ng::cpu {

// The tiles of a dense or grouped product, in row order and at most `height` rows each. It also
// writes the zeros that the grouping asks for, in rows that no tile holds.
std::vector<TokenTile> prepare_token_tiles(const GemmProblem& problem, int height);

}  // namespace ng::cpu
