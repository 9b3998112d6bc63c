// The first step of every grouped CUDA GEMM.
#pragma once

#include "core/gemm_problem.hpp"
#include "core/kernel.hpp"

namespace ng::portable {

// Launches the kernel that lists a grouped product's tiles, in row order and at most `height` rows
// each, and writes the zeros that the grouping asks for. `scratch` holds `tile_list_bytes`. Nothing
// is launched for a dense product, whose list is absent, or for one that brings its own.
// Without `zeroes_rows`, the rows to which an index gives no group are left to the caller.
Status prepare_token_tiles(const GemmProblem& problem, int height, void* scratch,
                           const Launch& launch, TokenTileList& list, bool zeroes_rows = true);

}  // namespace ng::portable
