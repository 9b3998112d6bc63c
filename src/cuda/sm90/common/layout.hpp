// Where things lie in a block's shared memory and in a thread's registers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/common/fragments.hpp"
#include "cuda/sm90/common/variants.hpp"

namespace ng::sm90 {

// Offset of byte `col` of `row` in a 128B-swizzled tile. The tile is 1024-aligned, because the
// hardware takes the XOR from address bits.
constexpr uint32_t swizzled_offset(uint32_t row, uint32_t col) {
  return row * 128 + (col ^ (row % 8 * 16));
}

// The wgmma descriptor of such a tile has its address, in units of 16 bytes, as the low word.
inline constexpr int kDescriptorUnit = 16;
constexpr uint32_t descriptor_address(uint32_t shared_address) {
  return (shared_address & 0x3FFFF) / kDescriptorUnit;
}
constexpr uint64_t matrix_descriptor(uint32_t address) { return 0x4000004000000000 | address; }

// Offset of an element in a buffer of the tile loop's 16-bit output. Boxes of 64 columns are
// swizzled.
constexpr uint32_t buffer_offset(int box_cols, uint32_t row, uint32_t col) {
  return box_cols == 64 ? swizzled_offset(col / 64 * kSlab + row, col % 64 * 2)
                        : 2 * (row * box_cols + col);
}

// The place of the element `col` columns further on, from one in the first 16. `col` is a multiple
// of 16.
constexpr uint32_t along_row(int box_cols, uint32_t place, uint32_t col) {
  return box_cols == 64 ? (place ^ col % 64 * 2) + col / 64 * kSlab * 128 : place + 2 * col;
}

// The run-time parameters of a launch.
struct Tuning {
  int rows = 0;       // Weight rows of a tile.
  int stages = 0;     // Of the ring.
  int split = 1;      // Blocks of a cluster that share a tile's K, and then nothing else.
  int cluster_m = 1;  // Tile: blocks of a cluster that share weights.
  int cluster_n = 1;  // Tile: blocks of a cluster that share tokens.

  constexpr int cluster() const { return split * cluster_m * cluster_n; }
};

// Shared memory starts with the barrier for partial sums. Pairs of a `full` and an `empty` barrier
// follow, for the slots of scales and the stages, and then the scales.
inline constexpr int kPairBytes = 16;
inline constexpr int kScaleBarriers = kPairBytes;
inline constexpr int kStageBarriers = kScaleBarriers + 3 * kPairBytes;

constexpr int max_stages(const Variant& variant) { return variant.streams() ? 24 : 12; }
constexpr int first_scale_slot(const Variant& variant) {
  return kStageBarriers + max_stages(variant) * kPairBytes;
}

// One stage's scales are those of the tokens, and then those of the weights, each by part.
constexpr int stage_scale_bytes(const Variant& variant) {
  const Recipe recipe = variant.recipe();
  return 4 * (recipe.x_scales() * variant.tokens + recipe.w_scales() * variant.w_scales_per_part());
}

// A stage of the ring is a tile of tokens followed by one of weights.
constexpr int ring_offset(const Variant& variant) {
  const int scales = variant.scale_slots() * variant.stages_per_slot() * stage_scale_bytes(variant);
  return round_up(first_scale_slot(variant) + scales, 1024);
}

// The rest, in bytes.
struct SharedLayout {
  int stages;
  int stage_bytes;
  int output;  // The offset of the output buffers, or of the partial sums that wait to be sent.
  int total;
};

constexpr SharedLayout shared_layout(const Variant& variant, const Tuning& tuning) {
  const int ring = ring_offset(variant);
  const int stage_bytes = (variant.tokens + tuning.rows) * kStageRowBytes;
  // wgmma always reads whole slabs. Under a tile of fewer rows it reads on into whatever follows,
  // which reaches only sums that are never stored, but must lie inside the allocation.
  const int end =
      ring + tuning.stages * stage_bytes + (variant.rows - tuning.rows) * kStageRowBytes;
  if (tuning.split == 1) {
    const int buffers = variant.streams() ? 0 : variant.slabs() * variant.buffer_bytes();
    return {tuning.stages, stage_bytes, end, end + buffers};
  }
  // Partial sums take the ring's place once it is idle: those received, then those to send.
  const int sum_bytes = tuning.rows * variant.tokens * 4;
  const int received = ring + round_up(sum_bytes, tuning.split * variant.warp_sum_bytes());
  return {tuning.stages, stage_bytes, received,
          std::max(end, received + (variant.sends_in_bulk() ? sum_bytes : 0))};
}

}  // namespace ng::sm90
