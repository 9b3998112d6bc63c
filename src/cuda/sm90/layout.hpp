// Where things lie in a block's shared memory and in a thread's registers.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/sm90/variants.hpp"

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

// Offset of an element in one chunk of the tile loop's 16-bit output.
constexpr uint32_t chunk_offset(int chunk_cols, uint32_t row, uint32_t col) {
  return chunk_cols == 64 ? swizzled_offset(row, 2 * col) : 2 * (row * chunk_cols + col);
}

// A thread's sums, as offsets in tokens and output columns from its first. In both fragments the
// registers 2i and 2i + 1 are neighbours in a row of the output.
struct TileFragment {
  static constexpr int first_token(int lane) { return lane / 4; }
  static constexpr int first_col(int lane) { return lane % 4 * 2; }
  static constexpr int token(int i) { return i / 2 % 2 * 8; }
  static constexpr int col(int i) { return i / 4 * 8 + i % 2; }
};

// The stream loop's sums are transposed. This is their order once each lane has traded half of them
// with lane ^ 4.
struct StreamFragment {
  static constexpr int first_token(int lane) { return lane % 4 * 2; }
  static constexpr int first_col(int lane) { return lane / 8 * 2 + lane / 4 % 2 * 8; }
  static constexpr int token(int i) { return i / 4 * 8 + i / 2 % 2; }
  static constexpr int col(int i) { return i % 2; }
};

// When K is split, partial sums travel in units of 16 weight rows by 8 tokens, four to a lane.
inline constexpr int kUnitTokens = 8;
inline constexpr int kUnitBytes = kWarpRows * kUnitTokens * 4;

inline constexpr int kMaxStages = 32;

// The run-time parameters of a launch.
struct Tuning {
  int rows = 0;       // Weight rows of a tile.
  int stages = 0;     // Of the ring.
  int split = 1;      // Stream: blocks of a cluster that share a tile's K.
  int cluster_m = 1;  // Tile: blocks of a cluster that share weights.
  int cluster_n = 1;  // Tile: blocks of a cluster that share tokens.
  int chunks = 0;     // Tile: output chunks that a warp may have in flight.

  constexpr int cluster() const { return split * cluster_m * cluster_n; }
};

// Shared memory starts with the barrier for partial sums and then each stage's header: its `full`
// and `empty` barriers, its tokens' scales, and each part's weight scales.
inline constexpr int kFirstHeader = 16;
inline constexpr int kBarrierPairBytes = 16;

constexpr int header_bytes(const Variant& variant) {
  const int scales = variant.tokens + variant.recipe().parts * variant.w_scales_per_part();
  return kBarrierPairBytes + (variant.stages_scales() ? 4 * scales : 0);
}

// The rest, as byte offsets. A stage of the ring is a tile of tokens followed by one of weights.
struct SharedLayout {
  int stages;
  int stage_bytes;
  int ring;
  int output;
  int total;
};

constexpr SharedLayout shared_layout(const Variant& variant, const Tuning& tuning) {
  SharedLayout layout{};
  layout.stages = tuning.stages;
  layout.stage_bytes = (variant.tokens + tuning.rows) * kStageRowBytes;
  layout.ring = round_up(kFirstHeader + tuning.stages * header_bytes(variant), 1024);

  // wgmma always reads whole slabs. Under a tile of fewer rows it reads on into whatever follows,
  // which reaches only sums that are never stored, but must lie inside the allocation.
  int ring_bytes = tuning.stages * layout.stage_bytes + (variant.rows - tuning.rows) * kStageRowBytes;
  if (tuning.split > 1) {  // Partial sums land in the ring, once it is idle.
    const int units = tuning.rows / kWarpRows * (variant.tokens / kUnitTokens);
    ring_bytes = std::max(ring_bytes, round_up(units, tuning.split) * kUnitBytes);
  }
  layout.output = layout.ring + ring_bytes;
  layout.total = layout.output + variant.consumer_warps() * tuning.chunks * variant.chunk_bytes();
  return layout;
}

}  // namespace ng::sm90
