// The dense loop's consumer warps.
#pragma once

#include "cuda/sm90/common/finisher.cuh"
#include "cuda/sm90/common/store.cuh"
#include "cuda/sm90/dense/loaders.cuh"

namespace ng::sm90::dense {

template <Design kDesign>
class Consumer {
 public:
  __device__ Consumer(const Params& params, int warp)
      : params_(params),
        warp_(warp),
        stage_{.base = kept_base()},
        slot_{.base = stage_.base},
        release_(stage_.base, sharers_of<kDesign>(params)),
        ring_(uniform(descriptor_address(stage_.base + kDesign.ring()))),
        // The shuffle keeps it in a register, where ptxas would work it out again in the loop.
        x_scales_(
            __shfl_sync(~0U, stage_.base + kDesign.x_scales() + 4 * token_of(0), lane_index())) {}

  __device__ __forceinline__ void compute(Origin tile) {
    if (kDesign.consumers > 1 && tile.row + warp_ / 4 * kSlab >= params_.m) {
      for_each_slot([&](int stages) { skip(stages); });
      if constexpr (kDesign.gated) hand_over<false>();
      return;
    }
    const RowScales scales = read_row_scales(tile);
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; ++i) total_[i / kSums][i % kSums] = 0;
    for_each_slot([&](int stages) {
      consume_batches<kDesign.batch>(stages);
      if constexpr (kDesign.batch > kShortBatch) consume_batches<kShortBatch>(stages);
      consume_batches<1>(stages);
    });

    if constexpr (kDesign.scales_tiles()) apply_row_scales(scales);
    if (!params_.plain_output) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        apply_staged_epilogue(params_.epilogue, 0, tile.col, params_.n, total_[slab]);
      }
      if (!kDesign.gated && params_.epilogue.addend.present()) add_addend(tile);
    }
    if constexpr (kDesign.gated) {
      hand_over<true>();
    } else {
      store(tile);
    }
  }

  // Of the barriers of the tile that was last handed over.
  __device__ int last_parity() const { return tile_parity_ ^ 1; }

 private:
  static constexpr int kSlabs = kDesign.slabs_per_consumer();
  static constexpr int kSlabStride = kSlab * kDesign.consumers;
  static constexpr int kSums = kDesign.rows / 2;
  static constexpr int kSlabBytes = kDesign.warp_output_bytes();

  // The first of a thread's tokens in a slab. The other is eight further on.
  __device__ int token_of(int slab) const {
    return slab * kSlabStride + warp_ * kWarpRows + lane_index() / 4;
  }

  // Calls `take(stages)` for each of a tile's slots of weight scales, or once if there are none.
  template <class Take>
  __device__ __forceinline__ void for_each_slot(Take&& take) {
    if constexpr (!kDesign.scales_stages()) return take(params_.k_blocks);
    int left = params_.k_blocks;
#pragma unroll 1
    do {
      slot_.barriers().wait_full_watched();
      w_scales_ = slot_.base + kDesign.slots() + slot_.index * kDesign.slot_bytes();
      take(min(left, kSlotStages));
      ptx::bar_arrive<kDesign.consumer_warps() + 1>(kSlotRead + slot_.index);
      slot_.advance(kSlots);
      left -= kSlotStages;
    } while (left > 0);
  }

  // A stage's scales, as bits.
  struct BlockScales {
    uint32_t x[kSlabs][2];
    uint32_t w[kDesign.runs() / 4 + 1][4];

    __device__ float of_sum(int slab, int i) const {
      const int run = TileFragment::col(i) / kDesign.run_rows();
      return __fmul_rn(__uint_as_float(x[slab][i / 2 % 2]), __uint_as_float(w[run / 4][run % 4]));
    }
  };

  // A stage that is full, and its scales once they are read.
  struct Taken {
    RingPosition position;
    BlockScales scales{};
  };

  __device__ __forceinline__ void read_block_scales(Taken& stage) {
    if constexpr (!kDesign.scales_stages()) return;
    BlockScales& scales = stage.scales;
    const int offset = stage.position.index * kDesign.x_scale_bytes();
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      ptx::ld_shared(scales.x[i / 2][i % 2],
                     x_scales_ + offset + 4 * (i / 2 * kSlabStride + i % 2 * 8));
    }
#pragma unroll
    for (int run = 0; run < kDesign.runs(); run += 4) {
      if (run + 1 == kDesign.runs()) {
        ptx::ld_shared(scales.w[run / 4][0], w_scales_ + 4 * run);
      } else {
        ptx::ld_shared(scales.w[run / 4], w_scales_ + 4 * run);
      }
    }
    w_scales_ += kDesign.w_scale_bytes();
  }

  __device__ __forceinline__ void take(Taken& stage) {
    stage.position = stage_;
    stage_.barriers().wait_full_watched();
    stage_.advance(kDesign.stages());
  }

  template <int kStages>
  __device__ __forceinline__ void consume_batches(int& left) {
#pragma unroll 1
    for (; left >= kStages; left -= kStages) consume<kStages>();
  }

  // A batch ends with nothing pending, since ptxas serialises a wgmma that is in flight across a
  // loop's back edge. A load from shared memory is slow while wgmmas run, and ptxas would put the
  // wait for it between two of them. So scales are read well before they are needed.
  template <int kStages>
  __device__ __forceinline__ void consume() {
    Taken stages[kStages];
    take(stages[0]);
    read_block_scales(stages[0]);
    if constexpr (kDesign.overlaps) {
      consume_overlapped(stages);
    } else {
      consume_in_turn(stages);
    }
  }

  template <int kStages>
  __device__ __forceinline__ void consume_overlapped(Taken (&stages)[kStages]) {
    static_assert(kSlabs == 1);
    float partial[2][kSums];
    start(partial[0], stages[0], 0);
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      const bool more = i + 1 < kStages;
      if (more) {
        take(stages[i + 1]);
        start(partial[(i + 1) % 2], stages[i + 1], 0);
        ptx::wgmma_wait_group<1>();
      } else {
        ptx::wgmma_wait_group<0>();
      }
      release_(stages[i].position.barriers());
      if (more) read_block_scales(stages[i + 1]);
      promote(partial[i % 2], stages[i].scales, 0);
    }
  }

  // Two warpgroups only just cover each other's promotions, so they get the next stage ready while
  // the wgmmas run. Three have time to spare, and would only release a stage later.
  template <int kStages>
  __device__ __forceinline__ void consume_in_turn(Taken (&stages)[kStages]) {
    constexpr bool kAhead = kDesign.consumers == 2;
    const auto prepare = [&](int i) {
      if (i == kStages) return;
      take(stages[i]);
      read_block_scales(stages[i]);
    };
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const bool last = slab == kSlabs - 1;
        float partial[kSums];
        start(partial, stages[i], slab);
        if (kAhead && last) prepare(i + 1);
        ptx::wgmma_wait_group<0>();
        if (last) release_(stages[i].position.barriers());
        promote(partial, stages[i].scales, slab);
      }
      if (!kAhead) prepare(i + 1);
    }
  }

  __device__ __forceinline__ void start(float (&partial)[kSums], const Taken& stage,
                                        int slab) const {
    constexpr int kRow = kStageRowBytes / kDescriptorUnit;
    const uint32_t first = ring_ + stage.position.index * (kDesign.stage_bytes() / kDescriptorUnit);
    const int token = slab * kSlabStride + warp_ / 4 * kSlab;
    start_product<Variant(kDesign)>(partial, first + token * kRow, first + kDesign.tokens * kRow,
                                    0);
  }

  __device__ __forceinline__ void promote(float (&partial)[kSums], const BlockScales& scales,
                                          int slab) {
    float(&total)[kSums] = total_[slab];
    ptx::pin(partial);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      total[i] = kDesign.scales_stages() ? fmaf(scales.of_sum(slab, i), partial[i], total[i])
                                         : total[i] + partial[i];
    }
    ptx::pin(total);
  }

  // A warpgroup with no tokens still owes the ring its arrivals.
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, stage_.advance(kDesign.stages())) {
      stage_.barriers().wait_full_watched();
      release_(stage_.barriers());
    }
  }

  // Those of a thread's tokens, and of one weight row in each 32.
  struct RowScales {
    float x[kSlabs][2];
    float w[ceil_div(kDesign.rows, 32)];
  };

  // They arrive while the tile is summed.
  __device__ __forceinline__ RowScales read_row_scales(Origin tile) const {
    RowScales scales{};
    if constexpr (kDesign.scales_tiles()) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int token = min(tile.row + token_of(i / 2) + i % 2 * 8, params_.m - 1);
        scales.x[i / 2][i % 2] = ptx::ld_global(params_.x_scales.at<float>(0, token, 0));
      }
#pragma unroll
      for (int i = 0; 32 * i < kDesign.rows; ++i) {
        const int row = min(tile.col + 32 * i + lane_index(), params_.n - 1);
        scales.w[i] = ptx::ld_global(params_.w_scales.at<float>(0, row, 0));
      }
    }
    return scales;
  }

  __device__ __forceinline__ void apply_row_scales(const RowScales& scales) {
    float w[2];
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (TileFragment::token(i) == 0) w[i % 2] = column_term(scales.w, TileFragment::col(i));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        total_[slab][i] = scaled(total_[slab][i], w[i % 2], scales.x[slab][i / 2 % 2]);
      }
    }
  }

  __device__ uint32_t own_boxes() const {
    return stage_.base + kOutput + warp_ * kSlabs * kSlabBytes;
  }

  // What this lane gives stmatrix or ldmatrix, for the first 16 columns of the first slab.
  __device__ uint32_t matrix_row() const {
    const int lane = ptx::fresh_thread_index() % 32;
    return own_boxes() + output_offset(kDesign, lane % 16, lane / 16 * 8);
  }

  // The addend has the output's type. It passes through the warp's boxes, so that its rows are read
  // whole, and all at once.
  __device__ __forceinline__ void add_addend(Origin tile) {
    constexpr unsigned kChunks = kDesign.rows / 8;
    const Matrix& addend = params_.epilogue.addend;
    if (ptx::elect_sync()) ptx::tma_wait_read();
    __syncwarp();
#pragma unroll 1
    for (unsigned i = ptx::fresh_thread_index() % 32; i < kSlabs * kWarpRows * kChunks; i += 32) {
      const int slab = i / kChunks / kWarpRows;
      const int row = i / kChunks % kWarpRows;
      const int col = i % kChunks * 8;
      const int token = tile.row + slab * kSlabStride + warp_ * kWarpRows + row;
      if (token >= params_.m || tile.col + col >= params_.n) continue;
      ptx::cp_async_16(own_boxes() + slab * kSlabBytes + output_offset(kDesign, row, col),
                       addend.at<uint16_t>(0, token, 0) + (tile.col + col));
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    __syncwarp();
    const uint32_t start = matrix_row();
    const bool is_f16 = addend.dtype == NG_FLOAT16;
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; i += 8) {
      const uint32_t row = output_along_row(kDesign, start, i % kSums * 2) + i / kSums * kSlabBytes;
      portable::Chunk<NG_BFLOAT16> terms;
      ptx::ldmatrix_x4(terms.words, &shared_at<uint4>(row));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& sum = total_[i / kSums][i % kSums + j];
        sum = rounded_sum(sum, is_f16 ? f16_to_float(terms.element(j)) : terms.value(j));
      }
    }
  }

  // To the finishers. A warpgroup with no tokens owes them its arrivals too.
  template <bool kHasTokens>
  __device__ __forceinline__ void hand_over() {
    const BarrierPair tiles{kTileBarriers, tile_parity_, stage_.base};
    tile_parity_ ^= 1;
    ptx::mbarrier_wait(tiles.empty(), tiles.parity);  // The first phase is their rehearsal.
    if constexpr (kHasTokens) {
      const uint32_t start = matrix_row();
#pragma unroll
      for (int i = 0; i < kSlabs * kSums; i += 8) {
        stage_eight<NG_BFLOAT16>(
            output_along_row(kDesign, start, i % kSums * 2) + i / kSums * kSlabBytes,
            total_[i / kSums] + i % kSums);
      }
    }
    publish_tile(tiles);
  }

  __device__ __forceinline__ void store(Origin tile) {
    const uint32_t boxes = own_boxes();
    const uint32_t start = matrix_row();
    if (ptx::elect_sync()) ptx::tma_wait_read();
    __syncwarp();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      uint32_t pairs[kSums / 2];
      round_pairs(params_.epilogue.out.dtype, total_[slab], pairs);
#pragma unroll
      for (int col = 0; col < kDesign.rows; col += 16) {
        const uint32_t* four = pairs + col / 4;
        ptx::stmatrix_x4(output_along_row(kDesign, start, col) + slab * kSlabBytes,
                         {four[0], four[1], four[2], four[3]});
      }
      ptx::fence_proxy_async();
      __syncwarp();
      const int row = tile.row + slab * kSlabStride + warp_ * kWarpRows;
      if (row < params_.m && ptx::elect_sync()) {
#pragma unroll
        for (int col = 0; col < kDesign.rows; col += kDesign.warp_box_cols()) {
          ptx::tma_store(params_.maps[kOutputMap], {tile.col + col, row, 0},
                         boxes + slab * kSlabBytes + output_offset(kDesign, 0, col));
        }
        ptx::tma_commit();
      }
    }
  }

  const Params& params_;
  const int warp_;
  RingPosition stage_;
  SlotPosition slot_;
  const StageReleaser release_;
  const uint32_t ring_;  // As a descriptor's address.
  const uint32_t x_scales_;
  uint32_t w_scales_ = 0;  // The next stage's.
  int tile_parity_ = 0;
  float total_[kSlabs][kSums];
};

// Run by the consumer warps, each of which can initialise only one barrier at a time. The loaders
// meanwhile find their first tile.
template <Design kDesign>
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  constexpr int kWarps = kDesign.consumer_warps();
  if (ptx::elect_sync()) {
#pragma unroll
    for (int first = 0; first < kDesign.stages(); first += kWarps) {
      if (first + warp >= kDesign.stages()) break;
      const BarrierPair barriers = RingPosition{.index = first + warp}.barriers();
      ptx::mbarrier_init(barriers.full(), kDesign.stage_loaders());
      ptx::mbarrier_init(barriers.empty(), kWarps * sharers_of<kDesign>(params));
    }
    if (const int slot = kWarps - 1 - warp; slot < kSlots) {
      ptx::mbarrier_init(SlotPosition{.index = slot}.barriers().full(), 32);
    }
    if (kDesign.gated && warp == 0) initialise_tile_barriers({kTileBarriers, 0}, kWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
#pragma unroll
  for (int helper = 0; helper < kHelperWarps; ++helper) {
    ptx::bar_arrive<kWarps + 1>(kHelperStart + helper);
  }
  if (params.order.cluster.size() > 1) ptx::cluster_sync_relaxed();
  ptx::bar_sync<kWarps>(kConsumersStart);
}

}  // namespace ng::sm90::dense
