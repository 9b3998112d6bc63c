// The ragged loop's shared memory, and how stages of four sizes share its ring.
#pragma once

#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90::ragged {

inline constexpr Variant kVariant = tile(kBlock, 256, 128);  // Of the tallest tile.
inline constexpr int kMaxSlabs = kVariant.slabs();
inline constexpr int kSlots = kVariant.scale_slots();
inline constexpr int kSlotStages = kVariant.stages_per_slot();

// A unit is a slab of an operand, or 64 x 64 of the output. A stage is a tile's slabs of tokens and
// then its weights.
inline constexpr int kUnitBytes = kSlab * kStageRowBytes;
inline constexpr int kWeightUnits = kVariant.rows / kSlab;
inline constexpr int kRingUnits = 20;

// The tallest tiles fit three stages into this many, and lend the rest to their output. Tokens,
// which a peer may load, never lie there.
inline constexpr int kNarrowUnits = kRingUnits - kWeightUnits;

// Tokens come in boxes of 16, 32 or 48 rows, or of whole slabs, but of no more than x has.
inline constexpr int kTokenBoxes = 3 + kMaxSlabs;

constexpr int box_of(int tokens) {
  return tokens <= kSlab ? (tokens - 1) / 16 : 3 + (tokens - 1) / kSlab;
}
constexpr int box_rows(int box, int m) {
  const int rows = box < 3 ? 16 * (box + 1) : kSlab * (box - 2);
  return rows < m ? rows : m;
}

// Each warpgroup has an upper and a lower buffer of output, of two units each.
constexpr int output_unit(bool lower, int warpgroup, int half) {
  if (!lower) return kRingUnits + 2 * warpgroup + half;
  return (half == 0 ? kRingUnits + 4 : kNarrowUnits) + warpgroup;
}
inline constexpr int kUnits = kRingUnits + 6;
inline constexpr int kOutputBoxRows = 16;

// The unit with one half of the columns of a tile's slab. The warpgroups share an odd last one.
constexpr int unit_of_slab(int slabs, int slab, int half) {
  if (slabs % 2 == 1 && slab == slabs - 1) return output_unit(true, half, 0);
  return output_unit(slab >= 2, slab % 2, half);
}

// Gathered tokens are copied by this many warps, whose lanes keep the distance of two in 16 bits.
inline constexpr int kGatherWarps = 2;
inline constexpr int kMostGathered = 1 << 15;

// Stages take the pairs of barriers in turn, wherever their data lies.
inline constexpr int kStagePairs = 8;
inline constexpr int kQueueEntries = 8;

// A slot of scales has a box for each two slabs, and then the weights' scales. A box starts at a
// multiple of four tokens, as TMA requires, and so is up to three tokens ahead of its slabs.
inline constexpr int kScaleBoxTokens = 2 * kSlab + 4;
inline constexpr int kScaleBoxBytes = 4 * kScaleBoxTokens * kSlotStages;
inline constexpr int kSlotBytes = 2 * kScaleBoxBytes + 128;

constexpr int scale_lead(int first_row) { return first_row & 3; }
constexpr int token_scale_offset(int stage, int pair, int token) {
  return pair * kScaleBoxBytes + 4 * (stage * kScaleBoxTokens + token);
}
constexpr int weight_scale_offset(int stage) { return 2 * kScaleBoxBytes + 4 * stage; }

// Offsets in bytes.
inline constexpr int kStagePairsAt = 0;
inline constexpr int kScalePairsAt = kStagePairsAt + 16 * kStagePairs;
inline constexpr int kTilePairAt = kScalePairsAt + 16 * kSlots;
inline constexpr int kWantedBarrierAt = kTilePairAt + 16;
inline constexpr int kReturnedBarrierAt = kWantedBarrierAt + 8;
inline constexpr int kMailBarrierAt = kReturnedBarrierAt + 8;
inline constexpr int kMailboxAt = round_up(kMailBarrierAt + 8, 16);
inline constexpr int kQueuePairsAt = kMailboxAt + 16;
inline constexpr int kQueueAt = kQueuePairsAt + 16 * kQueueEntries;
inline constexpr int kScalesAt = round_up(kQueueAt + 16 * kQueueEntries, 128);
inline constexpr int kUnitsAt = round_up(kScalesAt + kSlots * kSlotBytes, 1024);
inline constexpr int kSharedBytes = kUnitsAt + kUnits * kUnitBytes;

constexpr int slot_offset(unsigned slot) {
  return kScalesAt + static_cast<int>(slot % kSlots) * kSlotBytes;
}

// Of a finished sum of a tile of so many slabs.
constexpr int tile_offset(int slabs, unsigned token, unsigned col) {
  return kUnitsAt +
         unit_of_slab(slabs, static_cast<int>(token / kSlab), static_cast<int>(col / 64)) *
             kUnitBytes +
         static_cast<int>(swizzled_offset(token % kSlab, col % 64 * 2));
}

// Gives each stage its first unit. The loader and the consumers make the same calls.
class RingWalk {
 public:
  // When a tall tile ends, no stage of an earlier one may be left. A short K does not ensure that.
  constexpr explicit RingWalk(int k_blocks)
      : end_(k_blocks >= kSlotStages ? kRingUnits : kNarrowUnits) {}

  constexpr void start_tile(int slabs) {
    if (slabs == kMaxSlabs) end_ = kNarrowUnits;
  }

  // By the end of a slot of scales, a tall tile's output has had the time to leave.
  constexpr void end_slot(int slabs) {
    if (slabs < kMaxSlabs) end_ = kRingUnits;
  }

  constexpr int take(int units) {
    const int first = next_ > end_ - units ? 0 : next_;
    next_ = first + units;
    return first;
  }

 private:
  int end_;
  int next_ = 0;
};

}  // namespace ng::sm90::ragged
