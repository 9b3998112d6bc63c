// The stream loop: a GEMM with few tokens, whose time is that of reading its weights.
//
// It computes out^T = w * x^T, so that weights are wgmma's 64-row operand and tokens the narrow
// one. Each consumer warpgroup owns 64 weight rows. A stage is 128 bytes of K for the tokens and
// then the weights, swizzled (layout.hpp). The loaders (loaders.cuh) keep a deep ring in flight.
// Consumers wait on the `full` barriers of stages and of scales, and loaders on the rest
// (ring.cuh).
//
// FP8 tensor cores keep about 14 bits of a sum and truncate the rest. So each stage is summed
// alone, or each of its parts where a scale changes within it, and promoted to an FP32 total.
//
// Unsplit, a block walks many tiles, and adds the same terms in the same order as the tile loop.
// Split, a cluster has one tile and each block a run of K (split.cuh).
#include "cuda/sm90/common/scale_loader.cuh"
#include "cuda/sm90/common/split.cuh"
#include "cuda/sm90/common/store.cuh"

namespace ng::sm90 {
namespace {

template <Variant kVariant>
class StreamConsumer {
 public:
  __device__ StreamConsumer(const Params& params, const Place& place, int warp)
      : params_(params),
        place_(place),
        warp_(warp),
        stage_(params.layout, kept_base()),
        scales_(stage_.base) {}

  __device__ __forceinline__ void compute(const Tile& tile) {
#pragma unroll
    for (float& sum : total_) sum = 0;
    int blocks = place_.k_end - place_.k_begin;
    if constexpr (kVariant.overlaps_promotion()) {
      for (; blocks >= 4; blocks -= 4) consume<4>(blocks == 4);
      if (blocks & 2) consume<2>(blocks == 2);
      if (blocks & 1) consume<1>(true);
    } else {
      for (; blocks > 0; --blocks) consume<1>(blocks == 1);
    }
    if constexpr (kVariant.scales_tiles()) apply_tile_scales();

    if (!add_across_cluster<kVariant>(params_, place_.rank, warp_, total_)) return;
    if (params_.plain_output) return store_transposed(params_, tile, warp_, total_);
    in_batches(total_, ceil_div(tile.tokens.count, 2), [&](int first, const float* sums) {
      finish_transposed<kBatchSums<kSums>>(params_, tile, warp_, 2 * first,
                                           params_.problem.epilogue.alpha, sums);
    });
  }

 private:
  static constexpr int kSums = kVariant.tokens / 2;
  static constexpr int kParts = kVariant.recipe().parts;

  // Those of a thread's sums: two tokens in each eight, and two weight rows.
  struct Scales {
    float2 tokens[kSums / 4];
    float rows[2];

    __device__ float x(int i) const { return i % 2 == 0 ? tokens[i / 4].x : tokens[i / 4].y; }
    __device__ float w(int i) const { return rows[i / 2 % 2]; }
  };

  __device__ __forceinline__ Scales read_scales(uint32_t first, int part) const {
    constexpr bool kPerRow = kVariant.w_scale_step() == 1;
    constexpr bool kReadsWords = kVariant.recipe().reads_words;
    const int row = warp_ * kWarpRows + (kPerRow ? lane_index() / 4 : 0);
    Scales scales;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int offset =
          w_scale_offset<kVariant>(kReadsWords ? 0 : part, row + (kPerRow ? 8 * i : 0));
      scales.rows[i] = kReadsWords ? ue8m0_to_float(shared_at<uint8_t>(first + offset + part))
                                   : shared_at<float>(first + offset);
    }
#pragma unroll
    for (int i = 0; i < kSums / 4; ++i) {
      scales.tokens[i] =
          shared_at<float2>(first + x_scale_offset<kVariant>(part) + i * 32 + lane_index() % 4 * 8);
    }
    return scales;
  }

  // With two temporaries, a part is promoted while the next is on the tensor cores. The batch ends
  // with nothing pending, since ptxas serialises a wgmma that is in flight across a loop's back
  // edge. Batches never straddle two slots of scales.
  template <int kStages>
  __device__ __forceinline__ void consume(bool ends_tile) {
    constexpr int kLag = kVariant.overlaps_promotion() ? 1 : 0;
    constexpr int kSteps = kStages * kParts;
    float partial[kLag + 1][kSums];
    Stage<kVariant> ahead = stage_;
    uint32_t first_scales = 0;
#pragma unroll
    for (int step = 0; step < kSteps + kLag; ++step) {
      if (step < kSteps) {
        if (step % kParts == 0) ahead.barriers().wait_full();
        start_product<kVariant>(partial[step % (kLag + 1)], ahead.w_descriptor(warp_ / 4 * kSlab),
                                ahead.x_descriptor(0), step % kParts);
        if (step % kParts == kParts - 1) ahead.advance();
      }
      if (const int done = step - kLag; done >= 0) {
        Scales scales;
        if constexpr (kVariant.scales_stages()) {
          if (done == 0) first_scales = scales_.acquire();
          scales = read_scales(first_scales + done / kParts * stage_scale_bytes(kVariant),
                               done % kParts);
          if (done == kSteps - 1) scales_.release(ends_tile, kStages);
        }
        if (step < kSteps) {
          ptx::wgmma_wait_group<kLag>();
        } else {
          ptx::wgmma_wait_group<0>();
        }
        if (done % kParts == kParts - 1) {
          arrive_as_warp(stage_.barriers().empty());
          stage_.advance();
        }
        promote(partial[done % (kLag + 1)], scales);
      }
    }
  }

  __device__ __forceinline__ void promote(float (&partial)[kSums], const Scales& scales) {
    ptx::pin(partial);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      total_[i] = kVariant.scales_stages()
                      ? fmaf(__fmul_rn(scales.x(i), scales.w(i)), partial[i], total_[i])
                      : total_[i] + partial[i];
    }
    ptx::pin(total_);
  }

  __device__ __forceinline__ void apply_tile_scales() {
    const Scales scales = read_scales(scales_.acquire(), 0);
#pragma unroll
    for (int i = 0; i < kSums; ++i) total_[i] = scaled(total_[i], scales.w(i), scales.x(i));
    scales_.release(true);
  }

  const Params& params_;
  const Place& place_;
  const int warp_;
  Stage<kVariant> stage_;
  ScaleReader<kVariant> scales_;
  float total_[kSums];
};

template <size_t kIndex>
__global__ void __launch_bounds__(kVariants[kIndex].threads(), kVariants[kIndex].blocks_per_sm())
    stream_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Variant kVariant = kVariants[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  const Place place = place_of(params.schedule, blockIdx.x);
  if (warp >= kVariant.consumer_warps()) {
    run_loader<kVariant>(params, place, warp - kVariant.consumer_warps());
    attend_split<kVariant>(params);
  } else {
    initialise_barriers<kVariant>(params, warp);
    StreamConsumer<kVariant> consumer(params, place, warp);
    for_each_tile(params, place, successor, [&](const Tile& tile) { consumer.compute(tile); });
  }
}

}  // namespace

Status launch_stream(size_t variant, const Params& params, const Launch& launch) {
  return with_variant<Loop::kStream>(variant, params, [&](auto index, const cuda::Grid& grid) {
    return cuda::launch_kernel<stream_kernel<index>>(grid, launch, params);
  });
}

}  // namespace ng::sm90
