// The compiled variants of the 4-bit stream loop, and where its data lie in shared memory.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::w4 {

struct StreamDesign : Formats {
  int tokens;

  constexpr int span_bytes() const { return tokens * kStageRowBytes; }
  constexpr int token_bytes() const {
    return packed() ? span_bytes() + kScaleTileBytes : kSpans * span_bytes();
  }
};

// clang-format off
inline constexpr auto kStreamDesigns = [] {
  using formats::kBf16, formats::kF16, formats::kInt4, formats::kMxfp4, formats::kNvfp4;
  return std::to_array<StreamDesign>({
      {{kNvfp4, kNvfp4}, 8}, {{kNvfp4, kNvfp4}, 16},
      {{kNvfp4, kBf16}, 8}, {{kNvfp4, kBf16}, 16},
      {{kNvfp4, kF16}, 8}, {{kNvfp4, kF16}, 16},
      {{kMxfp4, kBf16}, 8}, {{kMxfp4, kBf16}, 16}, {{kMxfp4, kF16}, 8},
      {{kInt4, kBf16}, 8}, {{kInt4, kBf16}, 16},
      {{kInt4, kF16}, 8}, {{kInt4, kF16}, 16},
  });
}();
// clang-format on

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

// Strip s of a slab is its rows 8s to 8s + 7 and those 32 further on, whose scales are their
// neighbours.
inline constexpr int kStrips = kSlab / 16;

// Where a warp leaves its sums at the end of a tile. The padding of a token's line spreads the
// stores over the banks.
inline constexpr int kSumPitch = 4 * kSlab + 16;
constexpr uint32_t sums_offset(int tokens, uint32_t warp, uint32_t token, uint32_t row) {
  return (warp * tokens + token) * kSumPitch + 4 * row;
}

// A consumer thread then adds up four columns of one token, and of every `8 * teams`-th after it.
struct SumPlace {
  uint32_t slab;
  int token;
  uint32_t row;  // In the slab.
};

constexpr SumPlace sum_place(const StreamTuning& tuning, uint32_t thread) {
  const uint32_t slab = thread / 128 & tuning.slab_shift();
  return {slab, static_cast<int>(thread / 16 - 8 * slab), thread % 16 * 4};
}

// Token t belongs to the block of rank t % split, whose inbox has the sums of rank r in the line
// t - t % split + r.
inline constexpr int kInboxPitch = 4 * kSlab;

// A stage is the tokens, and then the weights' codes and scales.
struct StreamLayout {
  int stage_bytes;
  int stage_units;    // Of the size of a pair of barriers.
  int barrier_bytes;  // Of the whole ring.
  int sums;
  int inbox;
  int total;
};

// The sums take the idle ring's place, unless the block `persists` and loads on meanwhile.
constexpr StreamLayout stream_layout(const StreamDesign& design, const StreamTuning& tuning,
                                     bool persists) {
  const int stage_bytes = design.token_bytes() + tuning.rows * kStageRowBytes + scale_bytes(design);
  const int ring_end = kStreamRing + tuning.stages * stage_bytes;
  const int sums = persists ? ring_end : kStreamRing;
  const int inbox = std::max(ring_end, sums + tuning.consumer_warps() * design.tokens * kSumPitch);
  const int lines = tuning.split > 1 ? round_up(design.tokens, tuning.split) : 0;
  return {stage_bytes, stage_bytes / kPairBytes,   tuning.stages * kPairBytes, sums,
          inbox,       inbox + lines * kInboxPitch};
}

// The row of a group of eight that a quad reads. Four quads in a row then meet different banks.
constexpr int quad_row(int quad) { return quad % 4 * 2 + quad / 4; }

// Likewise the token of an octet, where a quad reads four neighbouring chunks of it.
constexpr int quad_token(int quad) { return quad / 2 + quad % 2 * 4; }

// Elements `pair` and `pair + 4` of eight 16-bit ones, as the decoder pairs the weights.
NG_HOST_DEVICE uint32_t pair_apart(const uint32_t (&words)[4], int pair) {
  return ptx::prmt(words[pair / 2], words[pair / 2 + 2], pair % 2 == 0 ? 0x5410 : 0x7632);
}

}  // namespace ng::sm90::w4
