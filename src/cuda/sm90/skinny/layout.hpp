// The skinny kernel's compiled shapes, and where it keeps things in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/gemm_problem.hpp"

namespace ng::sm90::skinny {

// A chunk is what one warp takes of every row at a time: a cache line along K.
inline constexpr int kChunkBytes = 128;
inline constexpr int kChunkElements = kChunkBytes / 2;
inline constexpr int kPieceBytes = 16;  // One lane's copy.
inline constexpr int kQuadBytes = 16;   // The sums of four neighbouring rows for one token.

inline constexpr int kWarps = 4;  // Eight were no faster on an H200, and start later.
inline constexpr int kThreads = 32 * kWarps;
// Leaves room on the SM for a block of the next launch.
inline constexpr int kMaxRingBytes = 104 * 1024;

struct Design {
  ng_dtype operand;
  int tokens;
  int rows;  // The most weight rows of a block.

  // A slot holds one warp's chunk: the weight rows, then the tokens.
  constexpr int slot_bytes() const { return (rows + tokens) * kChunkBytes; }
  constexpr int stage_bytes() const { return kWarps * slot_bytes(); }
  constexpr int stages() const { return kMaxRingBytes / stage_bytes(); }
  // A warp's sums replace its first slot. The padding spreads a fragment over all the banks.
  constexpr int sum_offset(int token, int row) const { return 4 * (token * (rows + 4) + row); }
};

inline constexpr std::array kDesigns{
    Design{NG_BFLOAT16, 8, 16},  Design{NG_BFLOAT16, 8, 32},  Design{NG_BFLOAT16, 16, 16},
    Design{NG_BFLOAT16, 16, 32}, Design{NG_BFLOAT16, 32, 16}, Design{NG_FLOAT16, 8, 16},
    Design{NG_FLOAT16, 8, 32},   Design{NG_FLOAT16, 16, 16},  Design{NG_FLOAT16, 16, 32},
    Design{NG_FLOAT16, 32, 16},
};

struct Tuning {
  int rows = 0;   // Weight rows of a block.
  int split = 1;  // Blocks of a cluster, which share out K.
};

// Piece `piece` of a slot's row. Eight rows put the same piece into eight groups of banks.
constexpr int piece_offset(int row, int piece) {
  return row * kChunkBytes + (piece ^ row % 8) * kPieceBytes;
}

// How a launch cuts up its problem.
struct Layout {
  int chunks;       // Along all of K.
  int rank_chunks;  // A block's share of them.
  int owned_quads;  // The most that one block of a cluster adds up.
  int quad_pitch;   // In its inbox, which has an entry from each block for each quad.
  int barrier;      // It counts the bytes of the inbox, which follows it.
  int total;

  constexpr int inbox() const { return barrier + kQuadBytes; }
};

constexpr Layout layout_of(const GemmProblem& problem, const Design& design, const Tuning& tuning) {
  Layout layout{};
  layout.chunks = static_cast<int>(ceil_div(problem.k, kChunkElements));
  layout.rank_chunks = ceil_div(layout.chunks, tuning.split);
  layout.owned_quads = ceil_div(static_cast<int>(problem.m) * design.rows / 4, tuning.split);
  layout.quad_pitch = (tuning.split | 1) * kQuadBytes;  // Odd, against bank conflicts.
  const int stages = std::min(design.stages(), ceil_div(layout.rank_chunks, kWarps));
  layout.barrier = stages * design.stage_bytes();
  layout.total = layout.inbox() + (tuning.split > 1 ? layout.owned_quads * layout.quad_pitch : 0);
  return layout;
}

}  // namespace ng::sm90::skinny
