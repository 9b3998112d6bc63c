// The rings between a block's loader warps and its consumers: one of stages and one of scales.
//
// A stage's `full` barrier takes one arrival from the weight loader and one from the token loader,
// each with its bytes. Its `empty` barrier takes one from every consumer warp of every block that
// shares the loads. A slot of scales is filled by the lanes of the scale loader, and emptied by the
// block's own consumer warps.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/params.cuh"

namespace ng::sm90 {

extern __shared__ __align__(1024) uint8_t shared_memory[];

__device__ __forceinline__ uint32_t shared_address(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The shuffle shows the compiler that the whole warp holds one value.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// Guards one buffer. `parity` is that of the buffer's present use.
struct BarrierPair {
  int offset;
  int parity;

  __device__ uint32_t full() const { return shared_address(offset); }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ bool is_full() const { return ptx::mbarrier_test_wait(full(), parity); }
  __device__ void wait_full() const { ptx::mbarrier_wait(full(), parity); }
  __device__ void wait_empty() const { ptx::mbarrier_wait(empty(), parity ^ 1); }
};

// One arrival for the warp, after all that its lanes have done.
__device__ __forceinline__ void arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  if (ptx::elect_sync()) ptx::mbarrier_arrive(barrier);
}

// A position in a ring. It runs on across tiles.
template <int kFirstPair>
struct Position {
  int index = 0;
  int parity = 0;

  __device__ BarrierPair barriers() const { return {kFirstPair + index * kPairBytes, parity}; }
  __device__ void advance(int size) {
    if (++index == size) {
      index = 0;
      parity ^= 1;
    }
  }
};

template <Variant kVariant>
struct Stage : Position<kStageBarriers> {
  static constexpr int kRing = ring_offset(kVariant);
  static constexpr int kTokenBytes = kVariant.tokens * kStageRowBytes;

  const SharedLayout& layout;
  uint32_t descriptor = first_descriptor();  // Kept ready, since a wgmma's issue waits on it.

  __device__ explicit Stage(const SharedLayout& layout) : layout(layout) {}
  __device__ void advance() {
    Position::advance(layout.stages);
    descriptor = first_descriptor() + index * (bytes() / kDescriptorUnit);
  }

  __device__ static uint32_t first_descriptor() {
    return descriptor_address(shared_address(kRing));
  }
  __device__ int bytes() const {
    return kVariant.streams() ? layout.stage_bytes : kTokenBytes + kVariant.rows * kStageRowBytes;
  }
  __device__ uint32_t x() const { return shared_address(kRing + index * bytes()); }
  __device__ uint32_t w() const { return x() + kTokenBytes; }
  __device__ uint32_t x_descriptor(int row) const {
    return descriptor + row * (kStageRowBytes / kDescriptorUnit);
  }
  __device__ uint32_t w_descriptor(int row) const { return x_descriptor(kVariant.tokens + row); }
};

template <Variant kVariant>
struct ScaleSlot : Position<kScaleBarriers> {
  static constexpr int kFirst = first_scale_slot(kVariant);
  static constexpr int kStageBytes = stage_scale_bytes(kVariant);
  static constexpr int kStages = kVariant.stages_per_slot();
  static constexpr int kSlots = kVariant.scale_slots();

  __device__ void advance() { Position::advance(kSlots); }
  __device__ int offset(int stage) const {
    return kFirst + (index * kStages + stage) * kStageBytes;
  }
};

// Gives a consumer warp each stage's scales in turn. A tile starts on a fresh slot.
template <Variant kVariant>
class ScaleReader {
 public:
  // Returns their offset.
  __device__ int acquire() const {
    if (stage_ == 0) slot_.barriers().wait_full();
    return slot_.offset(stage_);
  }

  __device__ void release(bool ends_tile, int stages = 1) {
    stage_ += stages;
    if (stage_ < ScaleSlot<kVariant>::kStages && !ends_tile) return;
    arrive_as_warp(slot_.barriers().empty());
    slot_.advance();
    stage_ = 0;
  }

 private:
  ScaleSlot<kVariant> slot_;
  int stage_ = 0;
};

__device__ __forceinline__ uint32_t partial_sums_barrier() { return shared_address(0); }

// Run by all warps, since each can initialise only one barrier at a time. The block or cluster
// synchronises afterwards.
template <Variant kVariant>
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  constexpr int kWarps = kVariant.threads() / 32;
  constexpr int kConsumerWarps = kVariant.consumer_warps();
  const auto initialise = [](int first, int index, int fillers, int emptiers) {
    const BarrierPair pair{first + index * kPairBytes, 0};
    ptx::mbarrier_init(pair.full(), fillers);
    ptx::mbarrier_init(pair.empty(), emptiers);
  };
  const Tuning& tuning = params.schedule.tuning;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int stage = kWarps - 1 - warp; stage < params.layout.stages; stage += kWarps) {
      initialise(kStageBarriers, stage, 2, kConsumerWarps * tuning.cluster_m * tuning.cluster_n);
    }
    if (warp < kVariant.scale_slots()) initialise(kScaleBarriers, warp, 32, kConsumerWarps);
    if (!kVariant.streams() && warp < kVariant.slabs()) initialise(kOutputBarriers, warp, 4, 1);
    if (warp == 3) ptx::mbarrier_init(partial_sums_barrier(), kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
}

// Starts sum = a * b^T over one part of a stage, or adds that to `sum`.
template <Variant kVariant, int kCount>
__device__ __forceinline__ void start_product(float (&sum)[kCount], uint32_t a, uint32_t b,
                                              int part, bool accumulate = false) {
  constexpr int kSteps = 4 / kVariant.recipe().parts;
  constexpr ng_dtype kOperand = kVariant.recipe().operand;
  ptx::pin(sum);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int along_k = (part * kSteps + step) * 32 / kDescriptorUnit;
    ptx::wgmma<kOperand>(sum, matrix_descriptor(a + along_k), matrix_descriptor(b + along_k),
                         step > 0 || accumulate);
  }
  ptx::wgmma_commit_group();
}

template <class T>
__device__ __forceinline__ T read_shared(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}

// Offset, from a stage's scales, of the one for weight row `row` of the tile.
template <Variant kVariant>
__device__ __forceinline__ int w_scale_offset(int part, unsigned row) {
  constexpr int kPerPart = kVariant.w_scales_per_part();
  constexpr unsigned kStep = kVariant.w_scale_step();
  return 4 * (kVariant.tokens + part * kPerPart + row / kStep);
}

}  // namespace ng::sm90
