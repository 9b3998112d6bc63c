// The ragged loop: out = x * w^T by groups in block FP8, for tiles that differ in height from one
// slab of 64 tokens to four, since an expert's tokens fill a tall tile only in part.
//
// A tile costs in proportion to its slabs. The two consumer warpgroups take whole slabs in turn and
// share an odd one by columns; a shorter tile's stages are smaller, so the ring holds more of them
// (layout.hpp); and clusters take tiles as they become free (queue.cuh), the last ones halved. It
// adds the same terms in the same order as the tile loop, whichever block has the tile.
//
// Consumers wait on the `full` barriers of the queue, the scales and the stages, and for the
// storing warp to free their buffers (output.cuh). The loaders wait on the `empty` ones, and for
// the ring's end, which the tallest tile lends to its output (loaders.cuh).
//
// It has no epilogue, and leaves a call with one to the tile loop: every step would be compiled for
// each height, and the consumers would have to keep a tile's place in registers.
#include "cuda/launch.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/schedule.hpp"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/ragged/loaders.cuh"
#include "cuda/sm90/ragged/output.cuh"
#include "cuda/sm90/ragged/plan.hpp"

namespace ng::sm90::ragged {
namespace {

constexpr int kSums = kVariant.rows / 2;

// A thread's totals of a tile.
template <int kSlabs>
struct Totals {
  static constexpr int kWhole = kSlabs / 2;
  static constexpr bool kHalved = kSlabs % 2 == 1;

  float whole[std::max(kWhole, 1)][kSums] = {};
  float halved[kSums / 2] = {};
};

class Consumer {
 public:
  __device__ Consumer(const Params& params, int warp)
      : params_(params),
        warp_(warp),
        walk_(params.k_blocks),
        release_(base_, params.cluster_size) {}

  // Returns the next job's tokens.
  template <int kSlabs>
  __device__ __forceinline__ TokenTile compute(const TokenTile& tile) {
    // Unrolled, ptxas hides a stage's wait and reads in the promotion before it. Only the tallest
    // tile gains more by that than the longer code loses.
    constexpr int kUnrolled = kSlabs == kMaxSlabs ? kSlotStages : 2;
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
    if (params_.problem.epilogue.out.dtype == NG_BFLOAT16) {
      hand_over<NG_BFLOAT16>(totals);
    } else {
      hand_over<NG_FLOAT16>(totals);
    }
    return next_tokens;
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
    if constexpr (kSlabs == kMaxSlabs) fill<kType, true>(warp_, totals.whole[1]);
    if constexpr (kSlabs % 2 == 1) fill<kType, true>(warp_, totals.halved);
    if constexpr (kSlabs > 1) fill<kType, false>(warp_, totals.whole[0]);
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

__device__ __forceinline__ void consume_jobs(const Params& params, int warp) {
  Consumer consumer(params, warp);
#pragma unroll 1
  for (TokenTile tile = take_job(0).tokens; tile.count > 0;) {
    if (tile.count > 3 * kSlab) {
      tile = consumer.compute<4>(tile);
    } else if (tile.count > 2 * kSlab) {
      tile = consumer.compute<3>(tile);
    } else {
      tile = tile.count > kSlab ? consumer.compute<2>(tile) : consumer.compute<1>(tile);
    }
  }
  await_last_stores(warp);
}

// A warp can initialise only one barrier at a time, so the warps share them out.
__device__ __forceinline__ void initialise_barriers(int sharers, int warp) {
  static_assert(kQueueEntries == kStagePairs);
  if (ptx::elect_sync()) {
    if (warp < kStagePairs) {
      const BarrierPair stage = stage_barriers(warp, shared_address(0));
      ptx::mbarrier_init(stage.full(), 1);
      ptx::mbarrier_init(stage.empty(), kVariant.consumer_warps() * sharers);
      ptx::mbarrier_init(queue_barriers(warp).full(), 1);
      ptx::mbarrier_init(queue_barriers(warp).empty(), kQueueReaders);
    } else if (const int slot = warp - kStagePairs; slot < kSlots) {
      const BarrierPair scales = slot_barriers(slot, shared_address(0));
      ptx::mbarrier_init(scales.full(), 32 + 1);  // Each lane's copies, and TMA's bytes.
      ptx::mbarrier_init(scales.empty(), 32 * kVariant.consumer_warps());
    } else if (slot == kSlots) {
      ptx::mbarrier_init(shared_address(kWantedBarrierAt), sharers);
      ptx::mbarrier_init(shared_address(kReturnedBarrierAt), 32);
      ptx::mbarrier_init(shared_address(kMailBarrierAt), 1);
    }
    ptx::fence_mbarrier_init();
  }
  __syncthreads();
  if (sharers > 1) ptx::cluster_sync_relaxed();
}

__global__ void __launch_bounds__(kVariant.threads(), 1)
    ragged_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  const int warp = uniform(threadIdx.x / 32);
  if (warp < kTokenBoxes) ptx::prefetch_tensormap(params.x_maps[warp]);
  if (warp == kTokenBoxes) ptx::prefetch_tensormap(params.w_map);
  if (warp > kTokenBoxes && params.boxed_scales) ptx::prefetch_tensormap(params.x_scale_map);
  initialise_barriers(params.cluster_size, warp);
  if (const int helper = warp - kVariant.consumer_warps(); helper >= 0) {
    ptx::setmaxnreg_dec<56>();
    const int rank = static_cast<int>(blockIdx.x) % params.cluster_size;
    ptx::follow_earlier_grid(successor);
    if (helper == 0 && params.cluster_size > 1) {
      load_operands<true>(params, rank);
    } else if (helper == 0) {
      load_operands<false>(params, rank);
    } else if (helper == 1) {
      load_scales(params);
    } else if (helper == 2) {
      store_jobs(params);
    } else if (rank == 0) {
      deal_jobs(params);
    } else {
      receive_jobs();
    }
  } else {
    ptx::setmaxnreg_inc<224>();
    ptx::follow_earlier_grid(successor);
    consume_jobs(params, warp);
  }
}

// Weights make way in L2 for tokens and an output of up to this size. For larger ones it is slower.
constexpr int64_t kKeptBytes = 16 << 20;

Status encode_maps(Params& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  // It gains 1% with a few hundred tokens to a group, and loses 2% on weights that L2 drops first.
  const bool reads_ahead = !params.evict_weights;
  NG_TRY(encode_tensor_map(problem.w.codes, {groups, problem.n, problem.k}, kVariant.rows,
                           kStageRowBytes, params.w_map, {.reads_ahead = reads_ahead}));
  for (int box = 0; box < kTokenBoxes; ++box) {
    NG_TRY(encode_tensor_map(problem.x.codes, {groups, problem.m, problem.k},
                             box_rows(box, params.m), kStageRowBytes, params.x_maps[box],
                             {.reads_ahead = reads_ahead}));
  }
  const Matrix& scales = problem.x.scales;
  const Matrix columns{scales.data, scales.dtype, scales.group_stride, scales.col_stride,
                       scales.row_stride};
  params.boxed_scales = suits_tma(columns, problem.m);
  if (params.boxed_scales) {
    NG_TRY(encode_tensor_map(columns, {groups, params.k_blocks, problem.m}, kSlotStages,
                             kScaleBoxTokens, params.x_scale_map));
  }
  return encode_tensor_map(problem.epilogue.out, {groups, problem.m, problem.n}, kOutputBoxRows,
                           kSlab, params.out_map);
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, int cluster_size, const Launch& launch) {
  Params params{};
  params.m = static_cast<int>(problem.m);
  params.n = static_cast<int>(problem.n);
  params.k_blocks = static_cast<int>(problem.x_scale_cols());
  params.cluster_size = cluster_size;
  params.clusters = static_cast<int>(std::min<int64_t>(
      2 * max_items(problem, cluster_size), resident_clusters(cluster_size, 1, launch.target)));
  params.item_cols = Divisor(ceil_div(params.n, kVariant.rows * cluster_size));
  params.band_tiles = static_cast<int>(band_tokens(params.k_blocks) / kVariant.tokens);
  params.evict_weights =
      expected_rows(problem) <= kVariant.tokens &&
      expected_groups(problem) * expected_rows(problem) <= kKeptBytes / (problem.k + 2 * problem.n);
  params.zeroes_rows = can_zero_rows(problem);
  params.problem = problem;
  NG_TRY(prepare_inputs(params.problem, kVariant.tokens, !params.zeroes_rows, launch));
  NG_TRY(encode_maps(params));
  const cuda::Grid grid{int64_t{params.clusters} * params.cluster_size, kVariant.threads(),
                        kSharedBytes, params.cluster_size};
  return cuda::launch_kernel<ragged_kernel>(grid, launch, params);
}

}  // namespace ng::sm90::ragged
