// How the Hopper loops apply an activation, as far as the host can follow it.
//
// A scale covers 128 results, which take 256 weight rows: more than a block has registers for. So
// the two blocks of a cluster each compute an ordinary tile of 128, and round it into shared memory
// as if to store it. Warps of both then read the pair, each for its share of the tokens.
#pragma once

#include "core/gemm_problem.hpp"
#include "cuda/prologue/kernels.hpp"

namespace ng::sm90 {

inline constexpr int kPairedRows = kScaleBlock;  // Of each block's tile.
inline constexpr int kFinisherWarps = 4;
inline constexpr int kRowLanes = 8;  // Of a warp that finishes a token. Each has two chunks.
inline constexpr int kTurnTokens = 32 / kRowLanes;

// The weight rows of a cluster's tiles: gates and their ups where those lie in halves, and
// otherwise neighbours.
struct TilePair {
  int step = 2 * kPairedRows;  // From one pair to the next.
  int offset = kPairedRows;    // From the first block's tile to the second's.

  constexpr int weight_row(int pair, int rank) const { return pair * step + rank * offset; }

  // The first result that the block with this tile stores.
  constexpr int out_col(const Activation& activation, int weight_row, int rank) const {
    if (!activation.has_gate()) return weight_row;
    return (weight_row - rank * offset) >> (activation.interleaved ? 1 : 0);
  }
};

constexpr TilePair tile_pair(const GemmProblem& problem) {
  if (!problem.gating.has_gate() || problem.gating.activation.interleaved) return {};
  return {kPairedRows, static_cast<int>(problem.out_cols())};
}

// Eight sums of a token: in whose tile, and from which column.
struct SumsAt {
  int rank;
  int col;
};

// The gates, or the ups, of eight results from `col` on. Interleaved, they are the first and the
// second eight of the 16 sums that hold both.
constexpr SumsAt sums_of(bool has_gate, bool interleaved, int rank, int col, bool up) {
  if (!has_gate) return {rank, col};
  if (!interleaved) return {up ? 1 : 0, col};
  return {2 * col / kPairedRows, 2 * col % kPairedRows + (up ? 8 : 0)};
}

// Which tokens a warp takes, kTurnTokens at a time. Without a gate, a block keeps to its own tile.
struct Turns {
  int first;
  int step;
};

constexpr Turns turns_of(bool has_gate, int rank, int warp, int warps) {
  if (!has_gate) return {warp * kTurnTokens, warps * kTurnTokens};
  return {(2 * warp + rank) * kTurnTokens, 2 * warps * kTurnTokens};
}

inline const char* gating_refusal(const GemmProblem& problem) {
  if (!problem.gating.present()) return "it is for a GEMM that an activation follows";
  if (problem.gating.dtype != NG_BFLOAT16) return "it only applies an activation to BF16";
  if (problem.n % (2 * kPairedRows) != 0) return "the weight's rows must be a multiple of 256";
  return has_aligned_rows(problem.epilogue.out, 16) ? nullptr : "it only writes aligned rows";
}

// What a block's finishing warps take for a tile, in µs.
inline double finishing_us(const Gating& gating, double tokens) {
  constexpr double kPerToken = 0.014;
  constexpr double kWithoutShortcut = 1.5;
  return tokens * kPerToken * (portable::is_plain_swiglu(gating.activation) ? 1 : kWithoutShortcut);
}

}  // namespace ng::sm90
