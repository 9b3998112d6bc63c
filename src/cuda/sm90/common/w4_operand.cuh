// How an operand of either 4-bit loop gets into a ring.
//
// A slot's `full` barrier takes an arrival with TMA's bytes. Scales in the 128x4 layout are among
// those. Any others are gathered by cp.async, and take one more from each lane.
#pragma once

#include "core/four_bit.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/waits.cuh"
#include "cuda/sm90/common/loaders.cuh"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::w4 {

// 4-bit codes with their scales, or 16-bit elements with none.
struct MappedOperand {
  CUtensorMap maps[2];  // One for each of `heights`.
  Matrix scales;
  std::array<int16_t, 2> heights;
  ScaleLayout layout;
  bool layered;  // Each group has its own matrix.
  bool gathers;
  int tile_rows;
  int scale_cols;
  int origin_mask;

  __device__ int arrivals() const { return gathers ? 1 + 32 : 1; }
  // Scales keep their place in a tile of 128 rows, but those of a listed tile start at the top.
  __device__ int scale_origin(int first_row) const { return first_row & origin_mask; }
};

// What weights need besides, if their scales multiply partial sums.
struct MappedGroups : decode::Groups {
  Matrix zero_point_bytes;
};

inline MappedGroups map_groups(const GemmProblem& problem) {
  return {decode::groups_of(problem.w, problem.k), problem.w.zero_points};
}

// With `listed`, a tile may start at any row.
inline Status encode_operand(const Operand& operand, Extents extents, int tile_rows, bool listed,
                             MappedOperand& mapped) {
  const Matrix scales = as_bytes(operand.scales);
  mapped.scales = scales;
  mapped.heights = box_heights<2>(static_cast<int>(extents.rows), tile_rows, listed);
  mapped.layout = operand.scale_layout;
  mapped.layered = operand.codes.group_stride != 0;
  mapped.tile_rows = tile_rows;
  if (operand.format.packed()) {
    mapped.gathers = listed || operand.scale_layout != ScaleLayout::k128x4 ||
                     !is_aligned(scales.data, 16) || scales.group_stride % 16 != 0 ||
                     !is_aligned(operand.zero_points.data, 16);
    mapped.origin_mask = listed ? 0 : kScaleTileRows - 1;
    mapped.scale_cols = static_cast<int>(extents.cols / operand.format.scale_cols);
  }
  extents.cols = operand.format.stored_cols(extents.cols);
  const int box_cols = kStageRowBytes / element_bytes(operand.codes.dtype);
  NG_TRY(encode_tensor_map(operand.codes, extents, mapped.heights[0], box_cols, mapped.maps[0]));
  if (mapped.heights[1] == mapped.heights[0]) return {};
  return encode_tensor_map(operand.codes, extents, mapped.heights[1], box_cols, mapped.maps[1]);
}

inline constexpr int kPaceCycles = 250;

// Where a ring's slots are, as offsets in shared memory. Its barriers are a Position's.
struct Ring {
  int first;
  int slot_bytes;
  int slots;
  // On its first lap, the loads after this many are spaced out. If every block asks for a whole
  // ring at once, its first stage arrives later: by 0.15 to 0.4 us on an H200.
  int unpaced = kMaxSlots;
};

// The weights that a tile meets.
template <class AnyParams>
__device__ __forceinline__ TokenTile weights_of(const AnyParams& params, const Tile& tile) {
  return {tile.tokens.group, tile.col, min(params.schedule.n - tile.col, params.w.tile_rows)};
}

// Loads the stages of one tile. The whole warp calls it. Whatever is not loaded is masked by the
// consumers, or reaches only sums that are never stored. `kTall` tiles have over 128 rows.
//
// A stage lasts only some 500 cycles, and each of a lone warp's instructions takes about ten. So
// whatever can be is worked out before the loop.
template <int kScaleK, bool kTall = false>
class TileLoader {
 public:
  // With `waits`, it reads nothing before the earlier grid ends.
  __device__ TileLoader(const MappedOperand& operand, const TokenTile& rows, bool evict, bool waits)
      : operand_(operand),
        rows_(rows),
        layer_(operand.layered ? rows.group : 0),
        box_bytes_((is_short() ? operand.heights[0] : operand.heights[1]) * kStageRowBytes),
        map_(is_short() ? operand.maps[0] : operand.maps[1]),
        policy_(ptx::createpolicy(evict)),
        waits_(waits) {
    ptx::prefetch_tensormap(map_);
  }

  // A slot has the codes, and then the scales.
  template <class Slot>
  __device__ __forceinline__ void load_packed(const Ring& ring, Slot& slot,
                                              const Share& share) const {
    if (operand_.gathers) return load_gathering(ring, slot, share);
    // Blocks may share a tile of scales, so those are never evicted early.
    const int top = rows_.row & -kScaleTileRows;
    const bool two_tiles = kTall && rows_.row + rows_.count > top + kScaleTileRows;
    const int scale_offset = operand_.tile_rows * kStageRowBytes;
    const int64_t next_tile = kScaleTileRows * operand_.scales.row_stride;
    const uint8_t* source = operand_.scales.at<uint8_t>(rows_.group, top, 0) +
                            int64_t{share.k_begin} * kWords * kScaleWordsBytes;
    int words_left = (operand_.scale_cols + 3) / 4 - share.k_begin * kWords;
    for_each_slot(ring, slot, share, [&](int stage, uint32_t to, uint32_t full) {
      const int bytes = min(words_left, kWords) * kScaleWordsBytes;
      if (ptx::elect_sync()) {
        load_box(to, stage * kStageRowBytes, full);
        ptx::bulk_load(to + scale_offset, source, bytes, full, ptx::kDefaultPolicy);
        if (two_tiles) {
          ptx::bulk_load(to + scale_offset + kScaleTileBytes, source + next_tile, bytes, full,
                         ptx::kDefaultPolicy);
        }
        ptx::mbarrier_arrive_expect_tx(full, box_bytes_ + (two_tiles ? 2 * bytes : bytes));
      }
      source += kWords * kScaleWordsBytes;
      words_left -= kWords;
    });
  }

  // The same for INT4, in a tile of at most 128 rows.
  template <class Slot>
  __device__ __forceinline__ void load_grouped(const MappedGroups& groups, const Ring& ring,
                                               Slot& slot, const Share& share) const {
    static_assert(!kTall);
    const int scale_offset = operand_.tile_rows * kStageRowBytes;
    const int top = rows_.row & -kScaleTileRows;
    const uint8_t* scales = operand_.scales.at<uint8_t>(rows_.group, top, 0);
    const uint8_t* zero_points = groups.zero_point_bytes.at<uint8_t>(rows_.group, top, 0);
    for_each_slot(ring, slot, share, [&](int stage, uint32_t to, uint32_t full) {
      const Words own = words_of(groups, stage, groups.scale_size);
      const Words zeros = groups.has_zero_points() ? words_of(groups, stage, 0) : Words{};
      if (ptx::elect_sync()) {
        load_box(to, stage * kStageRowBytes, full);
        int bytes = box_bytes_;
        if (!operand_.gathers) {
          bytes += load_tiled(scales, own, to + scale_offset, full);
          bytes += load_tiled(zero_points, zeros, to + scale_offset + kScaleTileBytes, full);
        }
        ptx::mbarrier_arrive_expect_tx(full, bytes);
      }
      if (!operand_.gathers) return;
      gather(operand_.scales, own, to + scale_offset);
      gather(groups.zero_point_bytes, zeros, to + scale_offset + kScaleTileBytes);
      ptx::cp_async_mbarrier_arrive_noinc(full);
    });
  }

  // A slot has a swizzled tile for each span.
  template <int kSpanBytes, class Slot>
  __device__ __forceinline__ void load_wide(const Ring& ring, Slot& slot,
                                            const Share& share) const {
    for_each_slot(ring, slot, share, [&](int stage, uint32_t to, uint32_t full) {
      if (!ptx::elect_sync()) return;
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        load_box(to + span * kSpanBytes, stage * kStageK + span * kSpanK, full);
      }
      ptx::mbarrier_arrive_expect_tx(full, kSpans * box_bytes_);
    });
  }

 private:
  static constexpr int kWords = kStageK / kScaleK / 4;  // Of a row's scales in a stage.

  // What a stage has of each row.
  struct Words {
    int first = 0;
    int bytes = 0;
  };

  __device__ static Words words_of(const decode::Groups& groups, int stage, int size) {
    const int first = groups.word_of(stage * kStageBlocks, size);
    return {first, groups.bytes_before((stage + 1) * kStageBlocks, size) - 4 * first};
  }

  // Returns the bytes that `full` is to expect.
  __device__ __forceinline__ static int load_tiled(const uint8_t* tile, Words words, uint32_t to,
                                                   uint32_t full) {
    const int bytes = ((words.bytes + 3) >> 2) * kScaleWordsBytes;
    if (bytes > 0) {
      ptx::bulk_load(to, tile + int64_t{words.first} * kScaleWordsBytes, bytes, full,
                     ptx::kDefaultPolicy);
    }
    return bytes;
  }

  __device__ __forceinline__ void gather(const Matrix& matrix, Words words, uint32_t to) const {
    const int origin = operand_.scale_origin(rows_.row);
#pragma unroll 1
    for (int word = 0; 4 * word < words.bytes; ++word) {
#pragma unroll 1
      for (int row = lane_index(); row < rows_.count; row += 32) {
        ptx::cp_async_4(to + scale_word_offset(origin, row, word),
                        scale_address(matrix, operand_.layout, rows_.group, rows_.row + row,
                                      4 * (words.first + word)),
                        min(words.bytes - 4 * word, 4));
      }
    }
    __syncwarp();
  }

  __device__ bool is_short() const { return rows_.count <= operand_.heights[0]; }

  __device__ __forceinline__ void load_box(uint32_t to, int col, uint32_t full) const {
    ptx::tma_load(to, map_, {col, rows_.row, layer_}, full, policy_);
  }

  // Calls `load(stage, slot's address, its full barrier)` as each slot becomes empty. Constant
  // weights fill the ring while the earlier grid runs, so only the consumers' waits may trap.
  template <class Slot, class Load>
  __device__ __forceinline__ void for_each_slot(const Ring& ring, Slot& slot, const Share& share,
                                                Load&& load) const {
    const uint32_t base = kept_base();
#pragma unroll 1
    for (int stage = share.k_begin; stage < share.k_end; ++stage, slot.advance(ring.slots)) {
      const uint32_t full = base + slot.barriers().offset;
      ptx::mbarrier_wait_watched(full + kPairBytes / 2, slot.parity ^ 1);
      if (waits_) ptx::griddepcontrol_wait();
      const int asked = stage - share.k_begin;
      if (asked >= ring.unpaced && asked < ring.slots) ptx::pause(kPaceCycles);
      load(stage, base + ring.first + slot.index * ring.slot_bytes, full);
    }
  }

  // A lane takes the same word of scales from every few rows.
  template <class Slot>
  __device__ __forceinline__ void load_gathering(const Ring& ring, Slot& slot,
                                                 const Share& share) const {
    for_each_slot(ring, slot, share, [&](int stage, uint32_t to, uint32_t full) {
      if (ptx::elect_sync()) {
        load_box(to, stage * kStageRowBytes, full);
        ptx::mbarrier_arrive_expect_tx(full, box_bytes_);
      }
      const int origin = operand_.scale_origin(rows_.row);
      const int word = lane_index() % kWords;
      const int col = 4 * (stage * kWords + word);
      const int bytes = min(operand_.scale_cols - col, 4);
#pragma unroll 1
      for (int first = 0; first < rows_.count; first += 32 / kWords) {
        const int row = first + lane_index() / kWords;
        if (row >= rows_.count || bytes <= 0) continue;
        ptx::cp_async_4(
            to + operand_.tile_rows * kStageRowBytes + scale_word_offset(origin, row, word),
            scale_address(operand_.scales, operand_.layout, rows_.group, rows_.row + row, col),
            bytes);
      }
      ptx::cp_async_mbarrier_arrive_noinc(full);
    });
  }

  const MappedOperand& operand_;
  const TokenTile rows_;
  const int layer_;
  const int box_bytes_;
  const CUtensorMap& map_;
  const uint64_t policy_;
  const bool waits_;
};

}  // namespace ng::sm90::w4
