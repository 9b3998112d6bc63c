// The tile loop: a product with many tokens, whose time is that of the tensor cores.
//
// Blocks are persistent. A tile's slabs of 64 tokens are dealt to the consumer warpgroups in turn,
// and one's promotion and epilogue hide behind another's wgmmas. Consumers meet only at the ring's
// barriers (ring.cuh). With too few tiles to
// fill the card, a cluster splits one tile's K instead (split.cuh).
//
// The blocks of a cluster share loads by multicast, so a stage is released to all of them.
#include "cuda/sm90/dispatch.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/split.cuh"
#include "cuda/sm90/tile_output.cuh"

namespace ng::sm90 {
namespace {

// The blocks that share this one's loads, itself included.
__device__ __forceinline__ int sharers(const Params& params) {
  return params.schedule.tuning.cluster_m * params.schedule.tuning.cluster_n;
}

template <Variant kVariant>
class TileConsumer {
 public:
  __device__ TileConsumer(const Params& params, const Place& place, int warp)
      : params_(params),
        place_(place),
        warp_(warp),
        stage_(params.layout),
        output_(params),
        releases_(lane_index() < sharers(params)),
        peer_base_(sharers(params) > 1 && releases_ ? ptx::mapa(shared_address(0), lane_index())
                                                    : shared_address(0)) {}

  __device__ __forceinline__ void compute(const Tile& tile) {
    const int tokens = uniform(tile.tokens.count) - warp_ / 4 * kSlab;
    const int slabs =
        tile.col < params_.problem.n && tokens > 0 ? ceil_div(tokens, kSlabStride) : 0;
    float total[kSlabs][kSums] = {};
    if (slabs == kSlabs) {
      accumulate<kSlabs>(total);
    } else if (kSlabs > 1 && slabs == 1) {
      accumulate<1>(total);
    } else {
      skip();
    }
    if constexpr (kVariant.scales_tiles()) apply_tile_scales(total);
    if constexpr (kVariant.can_split()) {
      if (params_.schedule.tuning.split > 1) return add_and_store(tile, total[0]);
    }

    // Rolled, with the second slab moved into the first one's registers, to halve the code.
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      store(tile, slab * kVariant.consumers + warp_ / 4, total[0]);
      if (slab + 1 == slabs) break;
#pragma unroll
      for (int i = 0; i < kSums; ++i) total[0][i] = total[kSlabs - 1][i];
    }
  }

 private:
  static constexpr int kSlabs = kVariant.slabs_per_consumer();
  static constexpr int kSlabStride = kSlab * kVariant.consumers;
  static constexpr int kSums = kVariant.rows / 2;
  static constexpr int kParts = kVariant.recipe().parts;
  static constexpr int kStep = kVariant.w_scale_step();
  static_assert(kSlabs <= (kVariant.recipe().fast_accumulation ? 1 : 2));

  // A stage's scales. Those per weight row are too many for registers, and stay at `offset`.
  struct Scales {
    float x[kSlabs][2];
    float w[kParts][kStep == 1 ? 1 : kVariant.rows / kStep];
    int offset;

    __device__ float of_token(int slab, int i) const { return x[slab][i / 2 % 2]; }
    __device__ float of_row(int part, int i) const {
      if constexpr (kStep > 1) return w[part][TileFragment::col(i) / kStep];
      const int col = TileFragment::first_col(lane_index()) + i / 4 * 8;
      const float2 pair = read_shared<float2>(offset + w_scale_offset<kVariant>(part, col));
      return i % 2 == 0 ? pair.x : pair.y;
    }
  };

  __device__ __forceinline__ Scales acquire_scales() const {
    Scales scales;
    scales.offset = scales_.acquire();
    const int first = scales.offset + 4 * (warp_ * kWarpRows + lane_index() / 4);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      scales.x[i / 2][i % 2] = read_shared<float>(first + 4 * (i / 2 * kSlabStride + i % 2 * 8));
    }
    if constexpr (kStep > 1) {
#pragma unroll
      for (int i = 0; i < kParts * kVariant.rows / kStep; ++i) {
        const int offset = w_scale_offset<kVariant>(i % kParts, i / kParts * kStep);
        scales.w[i % kParts][i / kParts] = read_shared<float>(scales.offset + offset);
      }
    }
    return scales;
  }

  // A warpgroup's time for a stage is a chain: issue, wait, promote. It is nearly as long as both
  // warpgroups' time on the tensor cores, so all else happens while the stage's last wgmmas run.
  template <int kLive>
  __device__ __forceinline__ void accumulate(float (&total)[kSlabs][kSums]) {
    if constexpr (kVariant.recipe().fast_accumulation) {
      accumulate_fast(total[0]);
    } else {
      constexpr bool kReadsAhead = kVariant.scales_stages() && kStep > 1;
      constexpr bool kReadsLate = kVariant.scales_stages() && kStep == 1;
      Scales next{};
      if constexpr (kReadsAhead) next = acquire_scales();
      bool ready = false;
#pragma unroll 1
      for (int left = place_.k_end - place_.k_begin; left > 0; --left) {
        if (!ready) stage_.barriers().wait_full();
        const Scales scales = kReadsLate ? acquire_scales() : next;
#pragma unroll
        for (int step = 0; step < kLive * kParts; ++step) {
          float partial[kSums];
          start(partial, step / kParts, step % kParts);
          if (step < kLive * kParts - 1) {
            await(partial);
          } else {
            const BarrierPair done = stage_.barriers();
            stage_.advance();
            if constexpr (kReadsAhead) {
              scales_.release(left == 1);
              if (left > 1) next = acquire_scales();
            }
            ready = __all_sync(~0U, stage_.barriers().is_full());
            await(partial);
            release(done);
          }
          promote(total[step / kParts], partial, scales, step / kParts, step % kParts);
        }
        if constexpr (kReadsLate) scales_.release(left == 1);
      }
    }
  }

  // The tensor cores keep the total, so a stage is released only once the next is under way.
  __device__ __forceinline__ void accumulate_fast(float (&total)[kSums]) {
    BarrierPair previous = stage_.barriers();
#pragma unroll 1
    for (int block = place_.k_begin; block < place_.k_end; ++block, stage_.advance()) {
      stage_.barriers().wait_full();
      start(total, 0, 0, true);
      ptx::wgmma_wait_group<1>();
      if (block > place_.k_begin) release(previous);
      previous = stage_.barriers();
    }
    await(total);
    release(previous);
  }

  // A warpgroup with no tokens still owes the rings its arrivals.
  __device__ __forceinline__ void skip() {
#pragma unroll 1
    for (int left = place_.k_end - place_.k_begin; left > 0; --left, stage_.advance()) {
      stage_.barriers().wait_full();
      release(stage_.barriers());
      if constexpr (kVariant.scales_stages()) {
        scales_.acquire();
        scales_.release(left == 1);
      }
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
                                                 const Scales& scales, int slab, int part) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if constexpr (kVariant.scales_stages()) {
        total[i] =
            fmaf(__fmul_rn(scales.of_token(slab, i), scales.of_row(part, i)), partial[i], total[i]);
      } else {
        total[i] += partial[i];
      }
    }
    ptx::pin(total);
  }

  // Lane r tells block r of the cluster.
  __device__ __forceinline__ void release(const BarrierPair& stage) const {
    __syncwarp();
    if (releases_) ptx::mbarrier_arrive_cluster(peer_base_ + stage.offset + 8);
  }

  __device__ __forceinline__ void apply_tile_scales(float (&total)[kSlabs][kSums]) {
    const Scales scales = acquire_scales();
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        total[slab][i] =
            __fmul_rn(__fmul_rn(total[slab][i], scales.of_row(0, i)), scales.of_token(slab, i));
      }
    }
    scales_.release(true);
  }

  __device__ __forceinline__ void add_and_store(const Tile& tile, const float (&partial)[kSums]) {
    constexpr int kUnitSums = kVariant.unit_sums();
    add_across_cluster<kVariant>(params_, place_.rank, warp_, kSums / kUnitSums, partial,
                                 [&](int warp, int piece, float(&sums)[kUnitSums]) {
                                   store_direct(tile, warp * kWarpRows, piece * 2 * kUnitSums,
                                                sums);
                                 });
  }

  __device__ __forceinline__ void store(const Tile& tile, int slab, float (&sums)[kSums]) {
    if (params_.staged_output) return output_.fill(tile, slab, warp_, sums);
    in_batches(sums, kSums, [&](int first, float(&batch)[kBatchSums<kSums>]) {
      store_direct(tile, slab * kSlab + warp_ % 4 * kWarpRows, 2 * first, batch);
    });
  }

  template <int kCount>
  __device__ __forceinline__ void store_direct(const Tile& tile, int token, int col,
                                               float (&sums)[kCount]) const {
    finish<TileFragment>(params_, corner_of<TileFragment>(params_, tile, token, col), sums);
  }

  const Params& params_;
  const Place& place_;
  const int warp_;
  Stage<kVariant> stage_;
  ScaleReader<kVariant> scales_;
  OutputBuffers<kVariant> output_;
  const bool releases_;
  const uint32_t peer_base_;
};

__device__ __forceinline__ void meet_cluster(const Params& params) {
  if (sharers(params) > 1) ptx::cluster_sync_relaxed();
}

template <size_t kIndex>
__global__ void __launch_bounds__(kVariants[kIndex].threads(), 1)
    tile_kernel(const __grid_constant__ Params params) {
  constexpr Variant kVariant = kVariants[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  initialise_barriers<kVariant>(params, warp);
  __syncthreads();

  if (const int helper = warp - kVariant.consumer_warps(); helper >= 0) {
    if constexpr (kVariant.consumers > 1) ptx::setmaxnreg_dec<kVariant.consumers == 2 ? 40 : 32>();
    meet_cluster(params);
    const Place place = place_of(params.schedule, blockIdx.x);
    if (helper < kLoaderWarps) {
      run_loader<kVariant>(params, place, helper);
    } else if (params.staged_output) {
      ptx::prefetch_tensormap(params.out_map);
      OutputBuffers<kVariant> output(params);
      for_each_tile(params, place, [&](const Tile& tile) { output.drain(tile); });
    }
    attend_split<kVariant>(params);
  } else {
    if constexpr (kVariant.consumers > 1)
      ptx::setmaxnreg_inc<kVariant.consumers == 2 ? 232 : 160>();
    meet_cluster(params);
    const Place place = place_of(params.schedule, blockIdx.x);
    TileConsumer<kVariant> consumer(params, place, warp);
    for_each_tile(params, place, [&](const Tile& tile) { consumer.compute(tile); });
  }
}

template <size_t kIndex>
struct TileEntry {
  static constexpr auto kKernel = tile_kernel<kIndex>;
};

}  // namespace

Status launch_tile(size_t variant, const Params& params, const Launch& launch) {
  return dispatch<Loop::kTile, TileEntry>(variant, params, launch);
}

}  // namespace ng::sm90
