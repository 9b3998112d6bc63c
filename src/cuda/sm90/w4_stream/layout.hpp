// The compiled variants of the NVFP4 stream loop, and where its data lie in shared memory.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::nvfp4 {

struct StreamDesign {
  Format x;
  int tokens;

  constexpr bool packed() const { return x.packed(); }
  // FP16 scales take fewer instructions.
  constexpr ng_dtype operand() const { return packed() ? NG_FLOAT16 : x.dtype(); }
  constexpr int span_bytes() const { return tokens * kStageRowBytes; }
  constexpr int token_bytes() const {
    return packed() ? span_bytes() + kScaleTileBytes : kSpans * span_bytes();
  }
};

inline constexpr std::array kStreamDesigns{
    StreamDesign{formats::kNvfp4, 8}, StreamDesign{formats::kNvfp4, 16},
    StreamDesign{formats::kBf16, 8},  StreamDesign{formats::kBf16, 16},
    StreamDesign{formats::kF16, 8},   StreamDesign{formats::kF16, 16},
};

// A consumer warp takes one span of a slab of rows. A team has such warps for a whole stage, and
// teams take stages in turn.
struct StreamTuning {
  int rows;    // One slab or two.
  int teams;   // One, or two if there is one slab.
  int split;   // Only with two teams, which have a thread for every four sums.
  int stages;  // A multiple of `teams`, so that a slot always serves the same one.

  constexpr int slab_shift() const { return rows > kSlab ? 1 : 0; }
  constexpr int team_warps() const { return kSpans << slab_shift(); }
  constexpr int consumer_warps() const { return teams * team_warps(); }
  constexpr int threads() const { return 32 * (consumer_warps() + 2); }
};

inline constexpr int kStreamRegisters = 96;
inline constexpr int kMaxStreamThreads = StreamTuning{kSlab, 2, 1, 2}.threads();
inline constexpr int kInboxBarrier = 0;
inline constexpr int kTileDoneBarrier = 8;
inline constexpr int kStreamRing = 1024;  // After the barriers.

// At the end of a tile each warp's sums take the ring's place. The padding of a token's line
// spreads the stores over the banks.
inline constexpr int kSumPitch = 4 * kSlab + 16;
constexpr uint32_t sums_offset(int tokens, uint32_t warp, uint32_t token, uint32_t row) {
  return kStreamRing + (warp * tokens + token) * kSumPitch + 4 * row;
}

// Token t belongs to the block of rank t % split, whose inbox has the sums of rank r in the line
// t - t % split + r.
inline constexpr int kInboxPitch = 4 * kSlab;

// A stage is the tokens, and then the weights' codes and scales.
struct StreamLayout {
  int stage_bytes;
  int stage_units;  // Of the size of a pair of barriers.
  int inbox;
  int total;
};

constexpr StreamLayout stream_layout(const StreamDesign& design, const StreamTuning& tuning) {
  const int stage_bytes = design.token_bytes() + tuning.rows * kStageRowBytes + kScaleTileBytes;
  const auto sums_end = static_cast<int>(sums_offset(design.tokens, tuning.consumer_warps(), 0, 0));
  const int inbox = std::max(kStreamRing + tuning.stages * stage_bytes, sums_end);
  const int lines = tuning.split > 1 ? round_up(design.tokens, tuning.split) : 0;
  return {stage_bytes, stage_bytes / kPairBytes, inbox, inbox + lines * kInboxPitch};
}

// The row of a group of eight that a quad reads. Four quads in a row then meet different banks.
constexpr int quad_row(int quad) { return quad % 4 * 2 + quad / 4; }

}  // namespace ng::sm90::nvfp4
