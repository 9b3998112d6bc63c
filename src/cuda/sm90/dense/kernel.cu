// The dense loop: the tile loop cut down to an ordinary FP8 layer, so that it starts and ends fast.
//
// In a model, a kernel finds the instruction caches full of other code, and each jump into a new
// part of its own waits for L2 or for memory. That costs the tile loop 1 to 5 us a launch on an
// H200. This one has no groups, split K or general output, and one short path from its first
// instruction to its last. The loaders' code comes first. Stages and their promotion are the tile
// loop's, and so are the bits.
//
// Consumers wait on a stage's `full` barrier and loaders on its `empty` one (loaders.cuh). Each
// consumer warp stores its own rows by TMA, and waits for no other.
#include "cuda/common/with_index.hpp"
#include "cuda/launch.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/store.cuh"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/dense/loaders.cuh"
#include "cuda/sm90/dense/plan.hpp"

namespace ng::sm90::dense {
namespace {

template <Design kDesign>
class Consumer {
 public:
  __device__ Consumer(const Params& params, int warp)
      : params_(params),
        warp_(warp),
        stage_{.base = kept_base()},
        slot_{.base = stage_.base},
        release_(stage_.base, params.order.cluster.size()),
        ring_(uniform(descriptor_address(stage_.base + kDesign.ring()))),
        // The shuffle keeps it in a register, where ptxas would work it out again in the loop.
        x_scales_(
            __shfl_sync(~0U, stage_.base + kDesign.x_scales() + 4 * token_of(0), lane_index())) {}

  __device__ __forceinline__ void compute(Origin tile) {
    if (kDesign.consumers > 1 && tile.row + warp_ / 4 * kSlab >= params_.m) {
      return for_each_slot([&](int stages) { skip(stages); });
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
    }
    store(tile);
  }

 private:
  static constexpr int kSlabs = kDesign.slabs_per_consumer();
  static constexpr int kSlabStride = kSlab * kDesign.consumers;
  static constexpr int kSums = kDesign.rows / 2;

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

  __device__ __forceinline__ void store(Origin tile) {
    constexpr int kSlabBytes = kDesign.warp_output_bytes();
    const uint32_t boxes = stage_.base + kOutput + warp_ * kSlabs * kSlabBytes;
    const int lane = ptx::fresh_thread_index() % 32;
    const uint32_t start = boxes + output_offset(kDesign, lane % 16, lane / 16 * 8);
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
      ptx::mbarrier_init(barriers.empty(), kWarps * params.order.cluster.size());
    }
    if (const int slot = kWarps - 1 - warp; slot < kSlots) {
      ptx::mbarrier_init(SlotPosition{.index = slot}.barriers().full(), 32);
    }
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

// ptxas puts the last branch of each `if` first.
template <size_t kIndex>
__global__ void __launch_bounds__(kDesigns[kIndex].threads(), 1)
    dense_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Design kDesign = kDesigns[kIndex];
  constexpr int kRegisters = kDesign.consumer_registers();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kHelperWarps) {
    initialise_barriers<kDesign>(params, warp - kHelperWarps);
    if constexpr (kRegisters > 0) ptx::setmaxnreg_inc<kRegisters>();
    Consumer<kDesign> consumer(params, warp - kHelperWarps);
    ptx::follow_earlier_grid(successor);
    for_each_tile<kDesign>(params.order, [&](Origin tile) { consumer.compute(tile); });
    if (ptx::elect_sync()) ptx::tma_wait_read();
  } else {
    if (ptx::elect_sync() && (kDesign.scales_stages() || warp != kScaleMap)) {
      ptx::prefetch_tensormap(params.maps[warp]);
    }
    if constexpr (kRegisters > 0) ptx::setmaxnreg_dec<kDesign.helper_registers()>();
    if (warp >= kDesign.stage_loaders()) {
      await_barriers<kDesign>(params, warp);
      if constexpr (kDesign.scales_stages()) load_slots<kDesign>(params);
    } else {
      load_stages<kDesign>(params, warp);
    }
  }
}

Status encode_maps(const GemmProblem& problem, const Design& design, Params& params) {
  const auto encode = [&](int map, const Matrix& codes, int rows, int height) {
    const Extents extents{1, rows, problem.k};
    NG_TRY(encode_tensor_map(codes, extents, std::min(rows, height), kStageRowBytes,
                             params.maps[map]));
    if (rows < height || rows % height == 0) return Status{};
    return encode_tensor_map(codes, extents, rows % height, kStageRowBytes,
                             params.maps[kLastWeightMap + map]);
  };
  NG_TRY(encode(kWeightMap, problem.w.codes, params.n, design.rows));
  NG_TRY(encode(kTokenMap, problem.x.codes, params.m, design.tokens));
  if (design.scales_stages()) {
    NG_TRY(encode_tensor_map({problem.x.scales.data, NG_FLOAT32, 0, scale_pitch(problem), 1},
                             {1, params.k_blocks, problem.m}, 1, scale_box_width(params.m, design),
                             params.maps[kScaleMap], {.swizzle = 0}));
  }
  return encode_tensor_map(problem.epilogue.out, {1, problem.m, problem.n}, kWarpRows,
                           design.warp_box_cols(), params.maps[kOutputMap],
                           {.swizzle = design.swizzle()});
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, size_t index, Cluster cluster,
                   const Launch& launch) {
  const Design& design = kDesigns[index];
  const Options& options = launch.target.options;
  Params params{};
  params.order =
      order_of(problem, design, cluster, resident_clusters(cluster.size(), 1, launch.target));
  params.k_blocks = static_cast<int>(ceil_div(problem.k, kStageRowBytes));
  params.m = static_cast<int>(problem.m);
  params.n = static_cast<int>(problem.n);
  params.early_weights = options.dependent_launch && options.constant_weights;
  params.evict_weights = evicts_weights(problem, design.tokens * cluster.m);
  params.plain_output = has_plain_output(problem);
  params.w_scales = problem.w.scales;
  params.x_scales = problem.x.scales;
  params.epilogue = problem.epilogue;
  NG_TRY(encode_maps(problem, design, params));
  const cuda::Grid grid{int64_t{params.order.clusters} * cluster.size(), design.threads(),
                        design.shared_bytes(), cluster.size()};
  return cuda::with_index<kDesigns.size()>(index, [&](auto known) {
    return cuda::launch_kernel<dense_kernel<known>>(grid, launch, params);
  });
}

}  // namespace ng::sm90::dense
