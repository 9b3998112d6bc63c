// The tile loop: out = x * w^T for many tokens, whose time is that of the tensor cores.
//
// Blocks are persistent. A tile's slabs of 64 tokens are dealt to the consumer warpgroups in turn,
// and one's promotion and epilogue hide behind another's wgmmas. Stages and their promotion are the
// stream loop's, so the bits depend on neither the loop nor the tile, but for a split or fast sums.
//
// Consumers wait on the rings' `full` barriers (ring.cuh) and for the storing warp to free their
// buffers (output.cuh). The blocks of a cluster share loads by multicast, so a stage is released to
// all of them. With too few tiles to fill the GPU, a cluster splits one tile's K instead
// (split.cuh). A thin last wave is halved along the tokens, which needs no such reduction.
#include "cuda/sm90/common/scale_loader.cuh"
#include "cuda/sm90/common/split.cuh"
#include "cuda/sm90/tile/output.cuh"

namespace ng::sm90 {
namespace {

template <Variant kVariant>
class TileConsumer {
 public:
  __device__ TileConsumer(const Params& params, const Place& place, int warp)
      : params_(params),
        place_(place),
        warp_(warp),
        stage_(params.layout, kept_base()),
        scales_(stage_.base),
        output_(params),
        release_(stage_.base, params.schedule.sharers) {}

  __device__ __forceinline__ void compute(const Tile& tile) {
    const int tokens = uniform(tile.tokens.count) - warp_ / 4 * kSlab;
    const int slabs =
        tile.col < params_.schedule.n && tokens > 0 ? ceil_div(tokens, kSlabStride) : 0;
    if (slabs == kSlabs) {
      accumulate<kSlabs>();
    } else if (kSlabs > 1 && slabs == 1) {
      accumulate<1>();
    } else {
      skip();
    }
    hold(0);
    if constexpr (kVariant.scales_tiles()) apply_tile_scales();
    if constexpr (kVariant.can_split()) {
      if (!add_across_cluster<kVariant>(params_, place_.rank, warp_, total_[0])) return;
    }
    if (!params_.plain_output) {
      if (!params_.staged_output) return store_direct(tile, slabs);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        apply_staged_epilogue(params_.problem.epilogue, tile.tokens.group, tile.col,
                              params_.schedule.n, total_[slab]);
      }
    }
    hold(slabs);
  }

  __device__ __forceinline__ void store_last(const Tile& tile) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (held_[slab]) output_.store_last(tile, slab_of_tile(slab), warp_, total_[slab]);
    }
  }

 private:
  static constexpr int kSlabs = kVariant.slabs_per_consumer();
  static constexpr int kSlabStride = kSlab * kVariant.consumers;
  static constexpr int kSums = kVariant.rows / 2;
  static constexpr int kParts = kVariant.recipe().parts;
  static constexpr int kXScales = kVariant.recipe().x_scales();
  static constexpr int kStep = kVariant.w_scale_step();
  static_assert(kSlabs <= (kVariant.recipe().fast_accumulation ? 1 : 2));

  // A stage's scales. Those per weight row are too many for registers, and stay at `address`.
  struct Scales {
    float x[kXScales][kSlabs][2];
    float w[kParts][kStep == 1 ? 1 : kVariant.rows / kStep];
    uint32_t address;

    __device__ float of_token(int part, int slab, int i) const {
      return x[part % kXScales][slab][i / 2 % 2];
    }
    __device__ float of_row(int part, int i) const {
      if constexpr (kStep > 1) return w[part][TileFragment::col(i) / kStep];
      const int col = TileFragment::first_col(lane_index()) + i / 4 * 8;
      const float2 pair = shared_at<float2>(address + w_scale_offset<kVariant>(part, col));
      return i % 2 == 0 ? pair.x : pair.y;
    }
  };

  __device__ __forceinline__ Scales read_scales(uint32_t address) const {
    Scales scales;
    scales.address = address;
    const uint32_t first = address + 4 * (warp_ * kWarpRows + lane_index() / 4);
#pragma unroll
    for (int turn = 0; turn < 2 * kSlabs * kXScales; ++turn) {
      const int i = turn % (2 * kSlabs);
      const int part = turn / (2 * kSlabs);
      scales.x[part][i / 2][i % 2] = shared_at<float>(first + x_scale_offset<kVariant>(part) +
                                                      4 * (i / 2 * kSlabStride + i % 2 * 8));
    }
    if constexpr (kStep > 1) {
      // threadIdx.y is 0. Without it ptxas moves these to uniform registers, and stalls to do so.
      const uint32_t same = address + 16 * threadIdx.y;
#pragma unroll
      for (int i = 0; i < kParts * kVariant.rows / kStep; ++i) {
        scales.w[i % kParts][i / kParts] =
            shared_at<float>(same + w_scale_offset<kVariant>(i % kParts, i / kParts * kStep));
      }
    }
    return scales;
  }

  __device__ __forceinline__ int slab_of_tile(int slab) const {
    return slab * kVariant.consumers + warp_ / 4;
  }

  __device__ __forceinline__ void hold(int slabs) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) held_[slab] = slab < slabs;
  }

  __device__ __forceinline__ void hand_over(int slab) {
    if (held_[slab]) output_.fill(slab_of_tile(slab), warp_, total_[slab]);
  }

  __device__ __forceinline__ void hand_over_from(int first) {
#pragma unroll
    for (int slab = first; slab < kSlabs; ++slab) hand_over(slab);
  }

  // The first stage is apart: it hands over the last tile while the tensor cores start on this one.
  template <int kLive>
  __device__ __forceinline__ void accumulate() {
    if constexpr (kVariant.recipe().fast_accumulation) {
      hand_over_from(0);
      accumulate_fast(total_[0]);
    } else {
      hand_over_from(kLive);
      int left = place_.k_end - place_.k_begin;
      stage_.barriers().wait_full();
      consume<kLive, true>({}, [] {});
      pass_scales(1, --left == 0);
      if constexpr (kLive == kSlabs && kVariant.unrolls_slots()) {
        constexpr int kSlotStages = kVariant.stages_per_slot();
#pragma unroll 1
        for (; left >= kSlotStages; left -= kSlotStages) consume_unrolled(left == kSlotStages);
      }
      while (left > 0) consume_while_ready<kLive>(left);
    }
  }

  // A warpgroup's time for a stage is a chain: issue, wait, promote. It is nearly as long as both
  // warpgroups' time on the tensor cores, so nothing else may lengthen it. Here ptxas hides a
  // stage's wait and reads in the promotion before it. The last stage starts a slot of scales.
  __device__ __forceinline__ void consume_unrolled(bool ends_tile) {
    constexpr int kSlotStages = kVariant.stages_per_slot();
    uint32_t address = scales_.address();
#pragma unroll
    for (int stage = 1; stage <= kSlotStages; ++stage) {
      if (stage == kSlotStages) {
        scales_.release(kSlotStages - 1, false);
        scales_.barriers().wait_full_watched();
        address = scales_.address();
      }
      const Scales scales = read_scales(address);
      stage_.barriers().wait_full_watched();
      consume<kSlabs, false>(scales, [] {});
      address += ScaleSlot<kVariant>::kStageBytes;
    }
    scales_.release(1, ends_tile);
  }

  // Here the look at the next stage hides in the last wgmmas.
  template <int kLive>
  __device__ __forceinline__ void consume_while_ready(int& left) {
    if constexpr (kVariant.scales_stages()) scales_.barriers().wait_full();
    stage_.barriers().wait_full();
    bool ready = false;
#pragma unroll 1
    do {
      const int slot = scales_.slot();
      consume<kLive, false>(kVariant.scales_stages() ? read_scales(scales_.address()) : Scales{},
                            [&] {
                              ready = stage_.barriers().is_full();
                              if constexpr (kVariant.scales_stages()) {
                                scales_.advance(1, left == 1);
                                ready &= scales_.barriers().is_full();
                              }
                            });
      if constexpr (kVariant.scales_stages()) scales_.release_if_left(slot);
      ready = __all_sync(~0U, ready);
      --left;
    } while (ready && left > 0);
  }

  // One full stage. `meanwhile` runs while its last wgmmas do, with `stage_` already at the next.
  // A tile's first stage reads its own scales, since they may come later than its operands.
  template <int kLive, bool kFirst, class Meanwhile>
  __device__ __forceinline__ void consume(Scales scales, Meanwhile&& meanwhile) {
    const BarrierPair stage = stage_.barriers();
#pragma unroll
    for (int step = 0; step < kLive * kParts; ++step) {
      const int slab = step / kParts;
      const int part = step % kParts;
      const bool last = step == kLive * kParts - 1;
      float partial[kSums];
      start(partial, slab, part);
      if (kFirst && part == 0) hand_over(slab);
      if (kVariant.scales_stages() && kFirst && step == 0) {
        scales_.barriers().wait_full();
        scales = read_scales(scales_.address());
      }
      if (last) {
        stage_.advance();
        meanwhile();
      }
      await(partial);
      if (last) release_(stage);
      promote(total_[slab], partial, scales, slab, part, kFirst && part == 0);
    }
  }

  __device__ __forceinline__ void pass_scales(int stages, bool ends_tile) {
    if constexpr (kVariant.scales_stages()) scales_.release(stages, ends_tile);
  }

  // The tensor cores keep the total, so a stage is released only once the next is under way.
  __device__ __forceinline__ void accumulate_fast(float (&total)[kSums]) {
#pragma unroll
    for (float& sum : total) sum = 0;
    BarrierPair previous = stage_.barriers();
#pragma unroll 1
    for (int block = place_.k_begin; block < place_.k_end; ++block, stage_.advance()) {
      stage_.barriers().wait_full();
      start(total, 0, 0, true);
      ptx::wgmma_wait_group<1>();
      if (block > place_.k_begin) release_(previous);
      previous = stage_.barriers();
    }
    await(total);
    release_(previous);
  }

  // A warpgroup with no tokens still owes the rings its arrivals.
  __device__ __forceinline__ void skip() {
    hand_over_from(0);
#pragma unroll 1
    for (int left = place_.k_end - place_.k_begin; left > 0; --left, stage_.advance()) {
      stage_.barriers().wait_full();
      release_(stage_.barriers());
      if constexpr (kVariant.scales_stages()) scales_.barriers().wait_full();
      pass_scales(1, left == 1);
    }
  }

  __device__ __forceinline__ void start(float (&sums)[kSums], int slab, int part,
                                        bool accumulate = false) const {
    start_product<kVariant>(sums, stage_.x_descriptor(slab * kSlabStride + warp_ / 4 * kSlab),
                            stage_.w_descriptor(0), part, accumulate);
  }

  __device__ __forceinline__ static void await(float (&sums)[kSums]) {
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
  }

  __device__ __forceinline__ static void promote(float (&total)[kSums],
                                                 const float (&partial)[kSums],
                                                 const Scales& scales, int slab, int part,
                                                 bool first) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float before = first ? 0 : total[i];
      if constexpr (kVariant.scales_stages()) {
        total[i] = fmaf(__fmul_rn(scales.of_token(part, slab, i), scales.of_row(part, i)),
                        partial[i], before);
      } else {
        total[i] = before + partial[i];
      }
    }
    ptx::pin(total);
  }

  __device__ __forceinline__ void apply_tile_scales() {
    scales_.barriers().wait_full();
    const Scales scales = read_scales(scales_.address());
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        total_[slab][i] = scaled(total_[slab][i], scales.of_row(0, i), scales.of_token(0, slab, i));
      }
    }
    scales_.release(1, true);
  }

  // Rolled, with the second slab moved into the first one's registers, to halve the code.
  __device__ __forceinline__ void store_direct(const Tile& tile, int slabs) {
    const Epilogue& epilogue = params_.problem.epilogue;
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      in_batches(total_[0], kSums, [&](int first, float(&batch)[kBatchSums<kSums>]) {
        const int token = slab * kSlabStride + warp_ * kWarpRows;
        const Corner corner = corner_of<TileFragment>(params_, tile, token, 2 * first);
        finish<TileFragment>(epilogue, params_.paired_output, corner, epilogue.alpha, batch);
      });
#pragma unroll
      for (int i = 0; i < kSums; ++i) total_[0][i] = total_[kSlabs - 1][i];
    }
  }

  const Params& params_;
  const Place& place_;
  const int warp_;
  Stage<kVariant> stage_;
  ScaleCursor<kVariant> scales_;
  OutputBuffers<kVariant> output_;
  const StageReleaser release_;
  float total_[kSlabs][kSums] = {};
  bool held_[kSlabs] = {};  // Slabs of the last tile that are still in `total_`.
};

template <size_t kIndex>
__global__ void __launch_bounds__(kVariants[kIndex].threads(), 1)
    tile_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Variant kVariant = kVariants[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  if (const int helper = warp - kVariant.consumer_warps(); helper >= 0) {
    expect_barriers<kVariant>(params);
    if constexpr (kVariant.consumers > 1) ptx::setmaxnreg_dec<kVariant.consumers == 2 ? 40 : 32>();
    const Place place = place_of(params.schedule, blockIdx.x);
    if (helper < kLoaderWarps) {
      run_loader<kVariant>(params, place, helper);
    } else {
      await_barriers<kVariant>(params, helper);
      if (params.stores_by_tma) OutputBuffers<kVariant>(params).drain_all(place, successor);
    }
    attend_split<kVariant>(params);
  } else {
    initialise_barriers<kVariant>(params, warp);
    if constexpr (kVariant.consumers > 1)
      ptx::setmaxnreg_inc<kVariant.consumers == 2 ? 232 : 160>();
    const Place place = place_of(params.schedule, blockIdx.x);
    TileConsumer<kVariant> consumer(params, place, warp);
    Tile last{};
    for_each_tile(params, place, successor, [&](const Tile& tile) {
      consumer.compute(tile);
      last = tile;
    });
    consumer.store_last(last);
  }
}

}  // namespace

Status launch_tile(size_t variant, const Params& params, const Launch& launch) {
  return with_variant<Loop::kTile>(variant, params, [&](auto index, const cuda::Grid& grid) {
    return cuda::launch_kernel<tile_kernel<index>>(grid, launch, params);
  });
}

}  // namespace ng::sm90
