// The norm and the activations of every GPU from SM80 on.
//
// A row is cut into tiles of 128 results. A team of neighbouring threads takes a tile, and its
// members take turns at the tile's chunks. Where a step or a scale needs the whole row, a CTA has a
// team for each of the row's tiles. Otherwise tiles are dealt out with no regard to rows.
#pragma once

#include <vector>

#include "core/kernel.hpp"
#include "core/prologue_problem.hpp"
#include "cuda/quantize/teams.hpp"

namespace ng::portable {

std::vector<Kernel<PrologueProblem>> prologue_kernels();

// The vector kernel's parameters: the chunks that a thread holds, and a CTA's threads.
enum PrologueParameter : uint8_t { kPrologueChunks, kPrologueThreads };

inline constexpr int kPrologueTile = 128;
inline constexpr int kMaxPrologueThreads = 1024;
inline constexpr int kMaxDealtThreads = 256;  // Where tiles are dealt out.

constexpr int team_size(int chunks) { return kPrologueTile / kChunk / chunks; }
constexpr bool needs_whole_rows(bool is_norm, Scaling scaling) {
  return is_norm || scaling == Scaling::kRow;
}

constexpr bool is_plain_swiglu(const Activation& activation) {
  return activation.function == NG_FUNCTION_SWIGLU && !activation.interleaved &&
         activation.limit == INFINITY;
}

// For a whole row. The kernel that has every activation needs more than 64 registers.
constexpr int max_row_threads(bool any_activation) {
  return any_activation ? 768 : kMaxPrologueThreads;
}

// Defined only in a build with CUDA.
Status vector_norm(const PrologueProblem& problem, const Config& config, const Launch& launch);
Status vector_activation(const PrologueProblem& problem, const Config& config,
                         const Launch& launch);
Status scalar_prologue(const PrologueProblem& problem, const Config& config, const Launch& launch);

}  // namespace ng::portable
