// The ragged loop's consumer warps.
#pragma once

#include "cuda/sm90/ragged/loaders.cuh"
#include "cuda/sm90/ragged/output.cuh"

namespace ng::sm90::ragged {

inline constexpr int kSums = kVariant.rows / 2;

// A thread's totals of a tile.
template <int kSlabs>
struct Totals {
  static constexpr int kWhole = kSlabs / 2;
  static constexpr bool kHalved = kSlabs % 2 == 1;

  float whole[std::max(kWhole, 1)][kSums] = {};
  float halved[kSums / 2] = {};
};

template <bool kGated>
class Consumer {
 public:
  __device__ Consumer(const Params& params, int warp)
      : params_(params), warp_(warp), walk_(params.k_blocks), release_(base_, params.sharers) {}

  // Returns the next job's tokens.
  template <int kSlabs>
  __device__ __forceinline__ TokenTile compute(const TokenTile& tile) {
    // Unrolled, ptxas hides a stage's wait and reads in the promotion before it. Only the tallest
    // tile gains more by that than the longer code loses, and beside finishers it lacks the
    // registers.
    constexpr int kUnrolled = kSlabs == kMaxSlabs && !kGated ? kSlotStages : 2;
    lead_ = scale_lead(tile.row);
    Totals<kSlabs> totals;
    walk_.start_tile(kSlabs);
    int left = params_.k_blocks;
#pragma unroll 1
    for (; left >= kSlotStages; left -= kSlotStages) {
      consume_slot<kSlabs, kUnrolled>(totals, kSlotStages);
      walk_.end_slot(kSlabs);
    }
    if (left > 0) consume_slot<kSlabs, 1>(totals, left);
    const TokenTile next_tokens = take_job(++job_).tokens;
    if constexpr (kGated) {
      const BarrierPair tiles = tile_barriers(job_ - 1, base_);
      tiles.wait_empty();
      hand_over<NG_BFLOAT16>(totals);
      publish_tile(tiles);
    } else if (params_.problem.epilogue.out.dtype == NG_BFLOAT16) {
      hand_over<NG_BFLOAT16>(totals);
    } else {
      hand_over<NG_FLOAT16>(totals);
    }
    return next_tokens;
  }

  // With finishers, this also keeps the block until its peer has read the last tile.
  __device__ __forceinline__ void await_last_output() const {
    if constexpr (kGated) {
      tile_barriers(job_, base_).wait_empty();
    } else {
      await_last_stores(warp_);
    }
  }

 private:
  // Of a thread's two rows.
  struct Scales {
    float upper;
    float lower;
  };

  template <int kSlabs, int kUnrolled>
  __device__ __forceinline__ void consume_slot(Totals<kSlabs>& totals, int stages) {
    const uint32_t scales = base_ + slot_offset(slot_);
    const BarrierPair slot = slot_barriers(slot_++, base_);
    slot.wait_full_watched();
#pragma unroll kUnrolled
    for (int stage = 0; stage < stages; ++stage) {
      consume(totals, scales, stage);
    }
    ptx::mbarrier_arrive(slot.empty());
  }

  template <int kSlabs>
  __device__ __forceinline__ void consume(Totals<kSlabs>& totals, uint32_t slot, int in_slot) {
    constexpr int kWhole = Totals<kSlabs>::kWhole;
    constexpr bool kHalved = Totals<kSlabs>::kHalved;
    constexpr int kUnit = kUnitBytes / kDescriptorUnit;
    const int warpgroup = warp_ / 4;

    // threadIdx.y is 0. Without it ptxas moves this to a uniform register, and stalls to do so.
    const float w = shared_at<float>(slot + weight_scale_offset(in_slot) + 16 * threadIdx.y);
    Scales scales[kWhole + kHalved];
#pragma unroll
    for (int i = 0; i < kWhole + kHalved; ++i) {
      const int row = (i < kWhole ? warp_ : warp_ % 4) * kWarpRows + lane_index() / 4;
      const uint32_t first = slot + token_scale_offset(in_slot, i, lead_ + row);
      scales[i] = {__fmul_rn(shared_at<float>(first), w),
                   __fmul_rn(shared_at<float>(first + 32), w)};
    }

    const BarrierPair stage = stage_barriers(stage_++, base_);
    const uint32_t tokens =
        descriptor_address(base_ + kUnitsAt) + walk_.take(kSlabs + kWeightUnits) * kUnit;
    const uint32_t weights = tokens + kSlabs * kUnit;
    stage.wait_full_watched();

    float whole[kSums];
    if constexpr (kHalved) {
      float halved[kSums / 2];
      if (kWhole > 0) start_product<kVariant>(whole, tokens + warpgroup * kUnit, weights, 0);
      start_product<kVariant>(halved, weights - kUnit, weights + warpgroup * kUnit, 0);
      if constexpr (kWhole > 0) {
        ptx::wgmma_wait_group<1>();
        promote(totals.whole[0], whole, scales[0]);
      }
      ptx::wgmma_wait_group<0>();
      release_(stage);
      promote(totals.halved, halved, scales[kWhole]);
    } else {
#pragma unroll
      for (int i = 0; i < kWhole; ++i) {
        start_product<kVariant>(whole, tokens + (2 * i + warpgroup) * kUnit, weights, 0);
        ptx::wgmma_wait_group<0>();
        if (i == kWhole - 1) release_(stage);
        promote(totals.whole[i], whole, scales[i]);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void promote(float (&total)[kCount], float (&partial)[kCount],
                                                 const Scales& scales) {
    ptx::pin(partial);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      total[i] =
          fmaf(TileFragment::token(i) == 0 ? scales.upper : scales.lower, partial[i], total[i]);
    }
    ptx::pin(total);
  }

  template <ng_dtype kType, int kSlabs>
  __device__ __forceinline__ void hand_over(const Totals<kSlabs>& totals) const {
    if constexpr (kSlabs == kMaxSlabs) fill<kGated, kType, true>(warp_, totals.whole[1]);
    if constexpr (kSlabs % 2 == 1) fill<kGated, kType, true>(warp_, totals.halved);
    if constexpr (kSlabs > 1) fill<kGated, kType, false>(warp_, totals.whole[0]);
  }

  const Params& params_;
  const int warp_;
  const uint32_t base_ = kept_base();
  RingWalk walk_;
  int lead_ = 0;  // Of the tile's scales.
  unsigned job_ = 0;
  unsigned stage_ = 0;
  unsigned slot_ = 0;
  const StageReleaser release_;
};

template <bool kGated>
__device__ __forceinline__ void consume_jobs(const Params& params, int warp) {
  Consumer<kGated> consumer(params, warp);
#pragma unroll 1
  for (TokenTile tile = take_job(0).tokens; tile.count > 0;) {
    if (tile.count > 3 * kSlab) {
      tile = consumer.template compute<4>(tile);
    } else if (tile.count > 2 * kSlab) {
      tile = consumer.template compute<3>(tile);
    } else {
      tile = tile.count > kSlab ? consumer.template compute<2>(tile)
                                : consumer.template compute<1>(tile);
    }
  }
  consumer.await_last_output();
}

// A warp can initialise only one barrier at a time, so the warps share them out.
template <bool kGated>
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  static_assert(kQueueEntries == kStagePairs);
  const bool gathers = kGated && params.gathers;
  if (warp < kTokenBoxes && !gathers) ptx::prefetch_tensormap(params.x_maps[warp]);
  if (warp == kTokenBoxes) ptx::prefetch_tensormap(params.w_map);
  if (warp > kTokenBoxes && params.boxed_scales) ptx::prefetch_tensormap(params.x_scale_map);
  // Every lane of every warp that has work, but for the one that fills the queue.
  const int readers = kVariant.threads() - 32 + (kGated ? 32 * (kFinisherWarps - !gathers) : 0);
  if (ptx::elect_sync()) {
    if (warp < kStagePairs) {
      const BarrierPair stage = stage_barriers(warp, shared_address(0));
      ptx::mbarrier_init(stage.full(), gathers ? 1 + 32 * kGatherWarps : 1);
      ptx::mbarrier_init(stage.empty(), kVariant.consumer_warps() * params.sharers);
      ptx::mbarrier_init(queue_barriers(warp).full(), 1);
      ptx::mbarrier_init(queue_barriers(warp).empty(), readers);
    } else if (const int slot = warp - kStagePairs; slot < kSlots) {
      const BarrierPair scales = slot_barriers(slot, shared_address(0));
      ptx::mbarrier_init(scales.full(), 32 + 1);  // Each lane's copies, and TMA's bytes.
      ptx::mbarrier_init(scales.empty(), 32 * kVariant.consumer_warps());
    } else if (slot == kSlots) {
      ptx::mbarrier_init(shared_address(kWantedBarrierAt), params.cluster_size);
      ptx::mbarrier_init(shared_address(kReturnedBarrierAt),
                         kGated ? arrivals_in_pair(kFinisherWarps) : 32);
      ptx::mbarrier_init(shared_address(kMailBarrierAt), 1);
    } else if (kGated && slot == kSlots + 1) {
      initialise_tile_barriers(tile_barriers(0, shared_address(0)), kVariant.consumer_warps());
    }
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  if (params.cluster_size > 1) ptx::cluster_sync_relaxed();
}

}  // namespace ng::sm90::ragged
