// How an operand of either NVFP4 loop gets into a ring.
//
// A slot's `full` barrier takes an arrival with TMA's bytes. Scales in the 128x4 layout are among
// those. Any others are gathered by cp.async, and take one more from each lane.
#pragma once

#include "cuda/ptx/bulk_load.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/pause.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/common/ring.cuh"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::nvfp4 {

// NVFP4 codes with their scales, or 16-bit elements with none.
struct Operand {
  CUtensorMap map;
  CUtensorMap tail_map;  // For a last box of fewer rows: TMA takes 8 ns to fill a row with zeros.
  Matrix scales;
  ScaleLayout layout;
  int rows;
  int box_rows;
  int scale_cols;
  bool layered;  // Each group has its own matrix.
  bool gathers;

  __device__ int arrivals() const { return gathers ? 1 + 32 : 1; }
};

inline Status encode_operand(const Matrix& data, const Matrix& scales, ScaleLayout layout,
                             Extents extents, int box_rows, Operand& operand) {
  const auto rows = static_cast<int>(extents.rows);
  operand.scales = scales;
  operand.layout = layout;
  operand.rows = rows;
  operand.box_rows = box_rows;
  operand.scale_cols = static_cast<int>(extents.cols / kNvfp4Block);
  operand.layered = data.group_stride != 0;
  operand.gathers =
      scales.present() && (layout != ScaleLayout::k128x4 || !is_aligned(scales.data, 16) ||
                           scales.group_stride % 16 != 0);
  if (scales.present()) extents.cols /= 2;
  const int box_cols = kStageRowBytes / element_bytes(data.dtype);
  if (rows >= box_rows) NG_TRY(encode_tensor_map(data, extents, box_rows, box_cols, operand.map));
  if (rows % box_rows == 0) return {};
  return encode_tensor_map(data, extents, rows % box_rows, box_cols, operand.tail_map);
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

// Loads the stages of one tile. The whole warp calls it. Whatever is not loaded is masked by the
// consumers, or reaches only sums that are never stored. `kTall` tiles have over 128 rows.
//
// A stage lasts only some 500 cycles, and each of a lone warp's instructions takes about ten. So
// whatever can be is worked out before the loop.
template <bool kTall>
class TileLoader {
 public:
  // With `waits`, it reads nothing before the earlier grid ends.
  __device__ TileLoader(const Operand& operand, int group, int first_row, bool evict, bool waits)
      : operand_(operand),
        group_(group),
        layer_(operand.layered ? group : 0),
        first_row_(first_row),
        rows_(min(operand.rows - first_row, operand.box_rows)),
        map_(rows_ == operand.box_rows ? operand.map : operand.tail_map),
        policy_(ptx::createpolicy(evict)),
        waits_(waits) {
    ptx::prefetch_tensormap(map_);
  }

  // A slot has the codes, and then the scales.
  template <class Slot>
  __device__ __forceinline__ void load_packed(const Ring& ring, Slot& slot, int begin,
                                              int end) const {
    if (operand_.gathers) return load_gathering(ring, slot, begin, end);
    // Blocks may share a tile of scales, so those are never evicted early.
    const int top = first_row_ & -kScaleTileRows;
    const bool two_tiles = kTall && first_row_ + rows_ > top + kScaleTileRows;
    const int code_bytes = rows_ * kStageRowBytes;
    const int scale_offset = operand_.box_rows * kStageRowBytes;
    const int64_t next_tile = kScaleTileRows * operand_.scales.row_stride;
    const uint8_t* source =
        operand_.scales.at<uint8_t>(group_, top, 0) + int64_t{begin} * kScaleTileBytes;
    int spans_left = (operand_.scale_cols + 3) / 4 - begin * kSpans;
    for_each_slot(ring, slot, begin, end, [&](int stage, uint32_t to, uint32_t full) {
      const int bytes = min(spans_left, kSpans) * kScaleSpanBytes;
      if (ptx::elect_sync()) {
        load_box(to, stage * kStageRowBytes, full);
        ptx::bulk_load(to + scale_offset, source, bytes, full, ptx::kDefaultPolicy);
        if (two_tiles) {
          ptx::bulk_load(to + scale_offset + kScaleTileBytes, source + next_tile, bytes, full,
                         ptx::kDefaultPolicy);
        }
        ptx::mbarrier_arrive_expect_tx(full, code_bytes + (two_tiles ? 2 * bytes : bytes));
      }
      source += kScaleTileBytes;
      spans_left -= kSpans;
    });
  }

  // A slot has a swizzled tile for each span.
  template <int kSpanBytes, class Slot>
  __device__ __forceinline__ void load_wide(const Ring& ring, Slot& slot, int begin,
                                            int end) const {
    for_each_slot(ring, slot, begin, end, [&](int stage, uint32_t to, uint32_t full) {
      if (!ptx::elect_sync()) return;
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        load_box(to + span * kSpanBytes, stage * kStageK + span * kSpanK, full);
      }
      ptx::mbarrier_arrive_expect_tx(full, kSpans * rows_ * kStageRowBytes);
    });
  }

 private:
  __device__ __forceinline__ void load_box(uint32_t to, int col, uint32_t full) const {
    ptx::tma_load(to, map_, {col, first_row_, layer_}, full, policy_);
  }

  // Calls `load(stage, slot's address, its full barrier)` as each slot becomes empty. Constant
  // weights fill the ring while the earlier grid runs, so only the consumers' waits may trap.
  template <class Slot, class Load>
  __device__ __forceinline__ void for_each_slot(const Ring& ring, Slot& slot, int begin, int end,
                                                Load&& load) const {
    const uint32_t base = uniform(shared_address(0));
#pragma unroll 1
    for (int stage = begin; stage < end; ++stage, slot.advance(ring.slots)) {
      const uint32_t full = base + slot.barriers().offset;
      ptx::mbarrier_wait_watched(full + kPairBytes / 2, slot.parity ^ 1);
      if (waits_) ptx::griddepcontrol_wait();
      if (stage - begin >= ring.unpaced && stage - begin < ring.slots) ptx::pause(kPaceCycles);
      load(stage, base + ring.first + slot.index * ring.slot_bytes, full);
    }
  }

  template <class Slot>
  __device__ __forceinline__ void load_gathering(const Ring& ring, Slot& slot, int begin,
                                                 int end) const {
    for_each_slot(ring, slot, begin, end, [&](int stage, uint32_t to, uint32_t full) {
      if (ptx::elect_sync()) {
        load_box(to, stage * kStageRowBytes, full);
        ptx::mbarrier_arrive_expect_tx(full, rows_ * kStageRowBytes);
      }
      gather_scales(stage, to + operand_.box_rows * kStageRowBytes);
      ptx::cp_async_mbarrier_arrive_noinc(full);
    });
  }

  // A lane takes one span of every eighth row.
  __device__ __forceinline__ void gather_scales(int stage, uint32_t to) const {
    const int span = lane_index() % kSpans;
    const int col = stage * kStageScales + 4 * span;
    const int bytes = min(operand_.scale_cols - col, 4);
#pragma unroll 1
    for (int first = 0; first < rows_; first += 32 / kSpans) {
      const int row = first + lane_index() / kSpans;
      if (row >= rows_ || bytes <= 0) continue;
      ptx::cp_async_4(
          to + scale_word_offset(first_row_, row, span),
          scale_address(operand_.scales, operand_.layout, group_, first_row_ + row, col), bytes);
    }
  }

  const Operand& operand_;
  int group_;
  int layer_;
  int first_row_;
  int rows_;
  const CUtensorMap& map_;
  uint64_t policy_;
  bool waits_;
};

}  // namespace ng::sm90::nvfp4
