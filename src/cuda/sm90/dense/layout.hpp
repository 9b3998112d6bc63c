// The dense loop's compiled tiles, and where things lie in a block's shared memory.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/sm90/common/gating.hpp"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90::dense {

inline constexpr int kMostSharedBytes = 232448;
inline constexpr int kMostStages = 20;
inline constexpr int kShortBatch = 4;   // For what is left of K after the whole ones.
inline constexpr int kHelperWarps = 4;  // A whole warpgroup, for setmaxnreg, as in the tile loop.

// The weights' block scales have a ring of their own, whose slots each serve a stage for each lane.
inline constexpr int kSlots = 2;
inline constexpr int kSlotStages = 32;

// Shared memory starts with the stages' pairs of barriers, the slots', and the finishers'.
inline constexpr int kSlotBarriers = kMostStages * kPairBytes;
inline constexpr int kTileBarriers = kSlotBarriers + kSlots * kPairBytes;
inline constexpr int kOutput = 1024;

// The largest power of two that divides `value`, up to `most`. nvcc 13.0 silently miscompiles a
// std::gcd that its front end does not fold.
constexpr int power_in(int value, int most) { return std::min(value & -value, most); }

struct Design : Variant {
  bool overlaps = false;  // A stage is promoted while the next is on the tensor cores.
  int batch = 4;          // Stages in one turn of the loop.
  bool gated = false;     // It has finishers, which apply an activation.

  constexpr int block_threads() const { return threads() + (gated ? 32 * kFinisherWarps : 0); }
  constexpr int stage_loaders() const { return scales_stages() ? 3 : 2; }
  constexpr int sum_registers() const {
    return (slabs_per_consumer() + (overlaps ? 2 : 1)) * rows / 2;
  }
  // What setmaxnreg gives a consumer and a helper, or 0 where an even share is enough.
  constexpr int consumer_registers() const {
    if (gated) return consumers == 1 ? 232 : 216;
    if (consumers == 3) return 160;
    return consumers == 2 && sum_registers() > 128 ? 232 : 0;
  }
  constexpr int helper_registers() const { return consumers == 3 || gated ? 32 : 40; }
  constexpr int finisher_registers() const { return consumers == 1 ? 128 : 48; }

  // A stage has one weight scale for each run of this many rows, which never straddles two blocks.
  constexpr int run_rows() const { return power_in(rows, kScaleBlock); }
  constexpr int runs() const { return scales_stages() ? rows / run_rows() : 0; }

  // Each consumer warp stores its 16 rows of a slab in boxes of its own. Those of 64 or 32 columns
  // are swizzled.
  constexpr int warp_box_cols() const { return rows % 32 == 0 ? power_in(rows, 64) : rows; }
  constexpr int swizzle() const { return rows % 32 == 0 ? 2 * warp_box_cols() : 0; }
  constexpr int warp_output_bytes() const { return kWarpRows * rows * 2; }

  // After the output come the ring, each of its stages' scales of the tokens, and the slots.
  constexpr int ring() const { return kOutput + round_up(tokens * rows * 2, 1024); }
  constexpr int stage_bytes() const { return (tokens + rows) * kStageRowBytes; }
  constexpr int x_scale_bytes() const { return scales_stages() ? 4 * tokens : 0; }
  constexpr int w_scale_bytes() const { return 4 * (runs() == 1 ? 1 : round_up(runs(), 4)); }
  constexpr int slot_bytes() const { return kSlotStages * w_scale_bytes(); }
  constexpr int stages() const {
    const int room = kMostSharedBytes - ring() - kSlots * slot_bytes();
    return std::min(kMostStages, room / (stage_bytes() + x_scale_bytes()));
  }
  constexpr int x_scales() const { return ring() + stages() * stage_bytes(); }
  constexpr int slots() const { return x_scales() + stages() * x_scale_bytes(); }
  constexpr int shared_bytes() const { return slots() + kSlots * slot_bytes(); }
};

// The offset of an element among a warp's boxes of one slab.
constexpr uint32_t output_offset(const Design& design, uint32_t row, uint32_t col) {
  const uint32_t cols = design.warp_box_cols();
  const uint32_t offset = 2 * ((col / cols * kWarpRows + row) * cols + col % cols);
  return design.swizzle() == 0 ? offset : offset ^ (offset >> 3 & (design.swizzle() - 16));
}

// The place of the element `col` columns further on, from one in the first 16. `col` is a multiple
// of 16.
constexpr uint32_t output_along_row(const Design& design, uint32_t place, uint32_t col) {
  const uint32_t cols = design.warp_box_cols();
  if (design.swizzle() == 0) return place + 2 * col;
  return (place ^ 2 * (col % cols)) + col / cols * cols * 2 * kWarpRows;
}

// The offset in shared memory of a sum of the tile.
constexpr uint32_t tile_offset(const Design& design, uint32_t token, uint32_t col) {
  const uint32_t warp = token / kWarpRows % design.consumer_warps();
  const uint32_t slab = token / kWarpRows / design.consumer_warps();
  return kOutput + (warp * design.slabs_per_consumer() + slab) * design.warp_output_bytes() +
         output_offset(design, token % kWarpRows, col);
}

constexpr Design in_turn(RecipeId recipe, int tokens, int rows, int batch = 8) {
  return {tile(recipe, tokens, rows), false, batch};
}

constexpr Design overlapped(RecipeId recipe, int tokens, int rows, int batch = 8) {
  return {tile(recipe, tokens, rows), true, batch};
}

constexpr Design gated(RecipeId recipe, int tokens) {
  return {tile(recipe, tokens, kPairedRows), tokens <= 128, tokens == 128 ? 16 : 8, true};
}

// The tensor cores idle between two batches, so a long one gains up to 2%. The narrow tiles of 64
// tokens wait for memory, and run for too short a time to pay for the longer code.
// clang-format off
inline constexpr std::array kDesigns{
    overlapped(kBlock, 64, 32, 4), overlapped(kBlock, 64, 48, 4), overlapped(kBlock, 64, 64),
    overlapped(kBlock, 64, 80, 4), overlapped(kBlock, 64, 96, 4), overlapped(kBlock, 64, 112, 4),
    overlapped(kBlock, 64, 128),
    overlapped(kBlock, 128, 64), overlapped(kBlock, 128, 80), overlapped(kBlock, 128, 96),
    overlapped(kBlock, 128, 112), overlapped(kBlock, 128, 128, 16), in_turn(kBlock, 128, 144),
    in_turn(kBlock, 128, 160), in_turn(kBlock, 128, 192, 16),
    in_turn(kBlock, 192, 64), in_turn(kBlock, 192, 96), in_turn(kBlock, 192, 112),
    in_turn(kBlock, 192, 128), in_turn(kBlock, 256, 112), in_turn(kBlock, 256, 128),

    overlapped(kChannel, 64, 32, 4), overlapped(kChannel, 64, 48, 4), overlapped(kChannel, 64, 64),
    overlapped(kChannel, 64, 96, 4), overlapped(kChannel, 64, 128),
    overlapped(kChannel, 128, 80), overlapped(kChannel, 128, 96), overlapped(kChannel, 128, 128, 16),
    in_turn(kChannel, 128, 160), in_turn(kChannel, 128, 192, 16), in_turn(kChannel, 192, 96),
    in_turn(kChannel, 192, 128), in_turn(kChannel, 256, 112), in_turn(kChannel, 256, 128),
};

inline constexpr std::array kGatedDesigns{
    gated(kBlock, 64), gated(kBlock, 128), gated(kBlock, 256),
    gated(kChannel, 64), gated(kChannel, 128), gated(kChannel, 256),
};
// clang-format on

}  // namespace ng::sm90::dense
