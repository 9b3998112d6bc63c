// The tile loop: a product with many tokens, whose time is that of the tensor cores.
//
// Blocks are persistent. A tile's slabs of 64 tokens are dealt to the consumer warpgroups in turn, and
// one's promotion and epilogue hide behind another's wgmmas. Consumers meet only at the ring's
// barriers (ring.cuh): each warp stages and stores its own 16 tokens of a slab.
//
// The blocks of a cluster share loads by multicast, so a stage is released to all of them.
#include "cuda/sm90/dispatch.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"

namespace ng::sm90 {
namespace {

template <Variant kVariant>
class TileConsumer {
 public:
  __device__ TileConsumer(const Params& params, int warp)
      : params_(params),
        warp_(warp),
        stage_{params.layout},
        releases_(lane_index() < params.schedule.cluster_size.value()),
        peer_offset_(ptx::mapa(shared_address(0), releases_ ? lane_index() : 0) - shared_address(0)) {}

  __device__ __forceinline__ void compute(const Tile& tile) {
    const int tokens = uniform(tile.tokens.count) - warp_ / 4 * kSlab;
    const int slabs = tile.col < params_.problem.n && tokens > 0 ? ceil_div(tokens, kSlabStride) : 0;
    float total[kSlabs][kSums] = {};
    turns_ = kVariant.consumers == 2 && (params_.debug & 2) && tile.tokens.count == kVariant.tokens && slabs > 0;
    if (slabs == kSlabs) {
      accumulate<kSlabs>(total);
    } else if (kSlabs > 1 && slabs == 1) {
      accumulate<1>(total);
    } else {
      accumulate<0>(total);
    }

    // Rolled, with the second slab moved into the first one's registers, to halve the code.
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      store(tile, slab, total[0]);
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
  static constexpr int kChunkCols = kVariant.chunk_cols();
  static_assert(kSlabs <= 2);

  // The scales that a thread holds in registers for one stage.
  struct Scales {
    float x[kSlabs][2];
    float w[kParts][kStep == 1 ? 1 : kVariant.rows / kStep];
  };

  template <int kLive>
  __device__ __forceinline__ void accumulate(float (&total)[kSlabs][kSums]) {
#pragma unroll 2
    for (int block = 0; block < params_.schedule.k_blocks; ++block, stage_.advance()) {
      stage_.wait_full();
      const Scales scales = read_scales();
      if constexpr (kLive == 0) release(stage_);
#pragma unroll
      for (int step = 0; step < kLive * kParts; ++step) {
        add_part(total[step / kParts], scales, step / kParts, step % kParts,
                 step == kLive * kParts - 1);
      }
    }
  }

  __device__ __forceinline__ Scales read_scales() const {
    Scales scales;
    const int first = stage_.scales() + 4 * (warp_ * kWarpRows + lane_index() / 4);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      scales.x[i / 2][i % 2] = read_shared<float>(first + 4 * (i / 2 * kSlabStride + i % 2 * 8));
    }
    if constexpr (kStep > 1) {
#pragma unroll
      for (int i = 0; i < kParts * kVariant.rows / kStep; ++i) {
        const int offset = w_scale_offset<kVariant>(i % kParts, i / kParts * kStep);
        scales.w[i % kParts][i / kParts] = read_shared<float>(stage_.scales() + offset);
      }
    }
    return scales;
  }

  __device__ __forceinline__ void start(float (&sums)[kSums], int slab, int part,
                                        bool accumulate = false) const {
    start_product<kVariant>(sums, stage_.x_descriptor(slab * kSlabStride + warp_ / 4 * kSlab),
                            stage_.w_descriptor(0), part, accumulate);
  }

  __device__ __forceinline__ void add_part(float (&total)[kSums], const Scales& scales, int slab,
                                           int part, bool last) {
    float partial[kSums];
    if (turns_) asm volatile("bar.sync %0, 256;" :: "r"(1 + warp_ / 4) : "memory");
    start(partial, slab, part);
    if (turns_) asm volatile("bar.arrive %0, 256;" :: "r"(2 - warp_ / 4) : "memory");
    const float* x_scale = scales.x[slab];
    if constexpr (kStep == 1) {
      // Too many scales to hold in registers, so the stage stays ours until they are applied.
      await(partial);
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const int col = TileFragment::first_col(lane_index()) + i / 4 * 8;
        const float2 w_scale = read_shared<float2>(stage_.scales() + w_scale_offset<kVariant>(part, col));
        const float scale = __fmul_rn(x_scale[i / 2 % 2], i % 2 == 0 ? w_scale.x : w_scale.y);
        total[i] = fmaf(scale, partial[i], total[i]);
      }
      if (last) release(stage_);
    } else {
      await(partial);
      if (last) release(stage_);
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const float w_scale = scales.w[part][TileFragment::col(i) / kStep];
        total[i] = fmaf(__fmul_rn(x_scale[i / 2 % 2], w_scale), partial[i], total[i]);
      }
    }
    ptx::pin(total);
  }

  __device__ __forceinline__ static void await(float (&sums)[kSums]) {
    ptx::wgmma_wait_group<0>();
    ptx::pin(sums);
  }

  // Lane r tells block r of the cluster.
  __device__ __forceinline__ void release(const Stage<kVariant>& stage) const {
    __syncwarp();
    if (releases_) ptx::mbarrier_arrive_cluster(stage.empty() + peer_offset_);
  }

  __device__ __forceinline__ void store(const Tile& tile, int slab, float (&sums)[kSums]) {
    const int token = slab * kSlabStride + warp_ * kWarpRows;
    if (token >= tile.tokens.count) return;
    const Corner corner = corner_of<TileFragment>(params_, tile, token, 0);
    apply_epilogue<kVariant, TileFragment>(params_.problem, corner, sums);
    if (!params_.staged_output) return store_direct<TileFragment>(params_, corner, sums);

    uint32_t pairs[kSums / 2];
    round_pairs(params_.problem.epilogue.out.dtype, sums, pairs);
    const int chunks = params_.schedule.tuning.chunks;
    const int lane = lane_index();
#pragma unroll
    for (int col = 0; col < kVariant.rows; col += kChunkCols) {
      if (chunk_ == 0) {
        if (ptx::elect_sync()) ptx::tma_store_wait_read();
        __syncwarp();
      }
      const int buffer = params_.layout.output + (warp_ * chunks + chunk_) * kVariant.chunk_bytes();
      if (++chunk_ == chunks) chunk_ = 0;
#pragma unroll
      for (int within = 0; within < kChunkCols; within += 16) {
        const uint32_t* four = pairs + (col + within) / 4;
        const int offset = chunk_offset(kChunkCols, lane % 16, within + lane / 16 * 8);
        ptx::stmatrix_x4(shared_address(buffer + offset), {four[0], four[1], four[2], four[3]});
      }
      ptx::fence_proxy_async();
      __syncwarp();
      store_chunk(tile, token, col, buffer);
    }
  }

  __device__ __forceinline__ void store_chunk(const Tile& tile, int token, int col, int buffer) {
    const Matrix& out = params_.problem.epilogue.out;
    const int rows = tile.tokens.count - token;
    const ptx::BoxCorner at{tile.col + col, tile.tokens.row + token, layer_of(out, tile)};
    if (rows >= kWarpRows) {
      if (ptx::elect_sync()) ptx::tma_store(params_.out_map, at, shared_address(buffer));
      return;
    }
    // TMA clips at the tensor's edge but not at a group's.
    constexpr int kVectors = kChunkCols / 8;
#pragma unroll 1
    for (int i = lane_index(); i < rows * kVectors; i += 32) {
      const int row = i / kVectors;
      const int within = i % kVectors * 8;
      if (at.col + within >= params_.problem.n) continue;
      *reinterpret_cast<uint4*>(out.at<uint16_t>(at.group, at.row + row, at.col + within)) =
          read_shared<uint4>(buffer + chunk_offset(kChunkCols, row, within));
    }
    __syncwarp();
  }

  const Params& params_;
  const int warp_;
  Stage<kVariant> stage_;
  const bool releases_;
  const uint32_t peer_offset_;
  bool turns_;
  int chunk_ = 0;  // The warp's next output buffer.
};

__device__ __forceinline__ void meet_cluster(const Params& params) {
  if (params.schedule.cluster_size.value() > 1) ptx::cluster_sync_relaxed();
}

template <size_t kIndex>
__global__ void __launch_bounds__(kVariants[kIndex].threads(), 1)
    tile_kernel(const __grid_constant__ Params params) {
  constexpr Variant kVariant = kVariants[kIndex];
  const int warp = uniform(threadIdx.x / 32);
  initialise_barriers<kVariant>(params, warp);
  __syncthreads();

  if (warp >= kVariant.consumer_warps()) {
    ptx::setmaxnreg_dec<kVariant.consumers == 2 ? 40 : 32>();
    meet_cluster(params);
    run_loader<kVariant>(params, warp - kVariant.consumer_warps());
  } else {
    ptx::setmaxnreg_inc<kVariant.consumers == 2 ? 232 : 160>();
    meet_cluster(params);
    if (params.staged_output) ptx::prefetch_tensormap(params.out_map);
    const Place place = place_of(params.schedule, blockIdx.x);
    TileConsumer<kVariant> consumer(params, warp);
    if (kVariant.consumers == 2 && (params.debug & 2) && warp >= 4) asm volatile("bar.arrive 1, 256;" ::: "memory");
    for_each_tile(params, place, [&](const Tile& tile) { consumer.compute(tile); });
    if (kVariant.consumers == 2 && (params.debug & 2) && warp < 4) asm volatile("bar.sync 1, 256;" ::: "memory");
    if (ptx::elect_sync()) ptx::tma_store_wait_read();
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
