// The stream loop: a product with few tokens, whose time is that of reading its weights.
//
// It computes out^T = w * x^T, so that weights are wgmma's 64-row operand and tokens the narrow one.
// Each consumer warpgroup owns 64 weight rows. The loaders (loaders.cuh) keep a deep ring in flight.
//
// Unsplit, a block walks many tiles. Split, a cluster has one tile and each block a run of K. After a
// cluster barrier, which says that every ring is idle, each block sends its partial sums into the ring
// of their owner, who waits for the bytes on its own barrier and adds them in rank order.
#include "cuda/sm90/dispatch.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"

namespace ng::sm90 {
namespace {

template <Variant kVariant>
class StreamConsumer {
 public:
  __device__ StreamConsumer(const Params& params, const Place& place, int warp)
      : params_(params), place_(place), warp_(warp), stage_{params.layout} {}

  __device__ __forceinline__ void compute(const Tile& tile) {
#pragma unroll
    for (float& sum : total_) sum = 0;
    int blocks = place_.k_end - place_.k_begin;
    if constexpr (kVariant.overlaps_promotion()) {
      for (; blocks >= 4; blocks -= 4) consume<4>();
      if (blocks & 2) consume<2>();
      if (blocks & 1) consume<1>();
    } else {
      for (; blocks > 0; --blocks) consume<1>();
    }
    if (params_.debug & 1) ptx::griddepcontrol_launch_dependents();
    if (params_.schedule.tuning.split > 1) {
      reduce_and_store(tile);
    } else {
      store(tile);
    }
  }

 private:
  static constexpr int kSums = kVariant.tokens / 2;
  static constexpr int kParts = kVariant.recipe().parts;

  // With two temporaries, a part is promoted while the next is on the tensor cores. The batch ends
  // with nothing pending, since ptxas serialises a wgmma that is in flight across a loop's back edge.
  template <int kStages>
  __device__ __forceinline__ void consume() {
    constexpr int kLag = kVariant.overlaps_promotion() ? 1 : 0;
    constexpr int kSteps = kStages * kParts;
    float partial[kLag + 1][kSums];
    Stage<kVariant> ahead = stage_;
#pragma unroll
    for (int step = 0; step < kSteps + kLag; ++step) {
      if (step < kSteps) {
        if (step % kParts == 0) ahead.wait_full();
        start_product<kVariant>(partial[step % (kLag + 1)],
                                ahead.w_descriptor(warp_ / 4 * kSlab), ahead.x_descriptor(0),
                                step % kParts);
        if (step % kParts == kParts - 1) ahead.advance();
      }
      if (const int done = step - kLag; done >= 0) {
        if (step < kSteps) {
          ptx::wgmma_wait_group<kLag>();
        } else {
          ptx::wgmma_wait_group<0>();
        }
        promote(partial[done % (kLag + 1)], done % kParts);
        if (done % kParts == kParts - 1) release();
      }
    }
  }

  __device__ __forceinline__ void promote(float (&partial)[kSums], int part) {
    ptx::pin(partial);
    if constexpr (kVariant.stages_scales()) {
      const int scales = stage_.scales();
      const int row = warp_ * kWarpRows + (kVariant.w_scale_step() == 1 ? lane_index() / 4 : 0);
      const int lower = kVariant.w_scale_step() == 1 ? row + 8 : row;
      const float w_scale[2] = {read_shared<float>(scales + w_scale_offset<kVariant>(part, row)),
                                read_shared<float>(scales + w_scale_offset<kVariant>(part, lower))};
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float2 x_scale = read_shared<float2>(scales + i / 4 * 32 + lane_index() % 4 * 8);
        const float scale = __fmul_rn(i % 2 == 0 ? x_scale.x : x_scale.y, w_scale[i / 2 % 2]);
        total_[i] = fmaf(scale, partial[i], total_[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSums; ++i) total_[i] += partial[i];
    }
    ptx::pin(total_);
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(stage_.empty());
    stage_.advance();
  }

  // Finishes whole units of `warp`'s rows, from `token` on. A lane holds two tokens of rows g and
  // g + 8; a trade with the lane of row g ^ 1 leaves it with neighbouring columns of the output.
  template <int kCount>
  __device__ __forceinline__ void finish(const Tile& tile, int warp, int token, const float* sums) {
    const bool odd = lane_index() & 4;
    float traded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float upper = sums[i / 4 * 4 + i / 2 % 2];
      const float lower = sums[i / 4 * 4 + i / 2 % 2 + 2];
      const float received = __shfl_xor_sync(~0U, odd ? upper : lower, 4);
      traded[i] = odd ? received : upper;
      traded[i + 1] = odd ? lower : received;
    }
    const Corner corner = corner_of<StreamFragment>(params_, tile, token, warp * kWarpRows);
    apply_epilogue<kVariant, StreamFragment>(params_.problem, corner, traded);
    store_direct<StreamFragment>(params_, corner, traded);
  }

  // Registers cannot be indexed, so the loop stays rolled by shifting them down.
  __device__ __forceinline__ void store(const Tile& tile) {
    constexpr int kBatch = std::min(kSums, 16);
#pragma unroll 1
    for (int token = 0; token < tile.tokens.count; token += 2 * kBatch) {
      finish<kBatch>(tile, warp_, token, total_);
#pragma unroll
      for (int i = kBatch; i < kSums; ++i) total_[i - kBatch] = total_[i];
    }
  }

  __device__ __forceinline__ void reduce_and_store(const Tile& tile) {
    const UnitDeal deal(params_.schedule, tile.tokens.count);
    const int split = deal.split.value();
    const uint32_t barrier = partial_sums_barrier();
    const int lane_offset = params_.layout.ring + 16 * lane_index();

    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(barrier, deal.bytes_for(place_.rank));
    ptx::cluster_sync_relaxed();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const int unit = deal.unit(warp_, i / 4);
      if (warp_ < deal.warps.value() && unit < deal.units) {
        const uint32_t slot = shared_address(deal.offset(unit, place_.rank) + lane_offset);
        ptx::st_async(ptx::mapa(slot, deal.owner(unit)),
                      make_float4(total_[i], total_[i + 1], total_[i + 2], total_[i + 3]),
                      ptx::mapa(barrier, deal.owner(unit)));
      }
    }

    // No peer touches this block's memory once its bytes are in, so it may then exit.
    ptx::mbarrier_wait(barrier, 0);
#pragma unroll 1
    for (int unit = warp_ * split + place_.rank; unit < deal.units;
         unit += kVariant.consumer_warps() * split) {
      const int first = (unit - place_.rank) * kUnitBytes + lane_offset;
      float sums[4] = {};
#pragma unroll
      for (int source = 0; source < NG_MAX_CLUSTER; ++source) {
        if (source >= split) continue;
        const float4 part = read_shared<float4>(first + source * kUnitBytes);
        sums[0] += part.x;
        sums[1] += part.y;
        sums[2] += part.z;
        sums[3] += part.w;
      }
      finish<4>(tile, unit % deal.warps, unit / deal.warps * kUnitTokens, sums);
    }
  }

  const Params& params_;
  const Place& place_;
  const int warp_;
  Stage<kVariant> stage_;
  float total_[kSums];
};

template <size_t kIndex>
__global__ void __launch_bounds__(kVariants[kIndex].threads(), kVariants[kIndex].blocks_per_sm())
    stream_kernel(const __grid_constant__ Params params) {
  constexpr Variant kVariant = kVariants[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  initialise_barriers<kVariant>(params, warp);
  __syncthreads();

  if (warp >= kVariant.consumer_warps()) {
    run_loader<kVariant>(params, warp - kVariant.consumer_warps());
    if (params.schedule.tuning.split > 1) ptx::cluster_sync_relaxed();
  } else {
    const Place place = place_of(params.schedule, blockIdx.x);
    StreamConsumer<kVariant> consumer(params, place, warp);
    for_each_tile(params, place, [&](const Tile& tile) { consumer.compute(tile); });
  }
}

template <size_t kIndex>
struct StreamEntry {
  static constexpr auto kKernel = stream_kernel<kIndex>;
};

}  // namespace

Status launch_stream(size_t variant, const Params& params, const Launch& launch) {
  return dispatch<Loop::kStream, StreamEntry>(variant, params, launch);
}

}  // namespace ng::sm90
