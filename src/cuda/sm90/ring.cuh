// The ring of stages between a block's loader warps and its consumers.
//
// A stage's `full` barrier takes one arrival from the weight loader and one from the token loader,
// each with its bytes, and one from each lane of the scale loader. Its `empty` barrier takes one from
// every consumer warp of every block that shares the loads.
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

// A position in the ring. It runs on across tiles.
template <Variant kVariant>
struct Stage {
  static constexpr int kHeaderBytes = header_bytes(kVariant);
  static constexpr int kTokenBytes = kVariant.tokens * kStageRowBytes;

  const SharedLayout& layout;
  int index = 0;
  int parity = 0;

  __device__ void advance() {
    if (++index == layout.stages) {
      index = 0;
      parity ^= 1;
    }
  }

  __device__ int bytes() const {
    return kVariant.streams() ? layout.stage_bytes : kTokenBytes + kVariant.rows * kStageRowBytes;
  }
  __device__ uint32_t x() const { return shared_address(layout.ring + index * bytes()); }
  __device__ uint32_t w() const { return x() + kTokenBytes; }
  __device__ uint32_t x_descriptor(int row) const {
    return descriptor_address(shared_address(layout.ring)) + index * (bytes() / kDescriptorUnit) +
           row * (kStageRowBytes / kDescriptorUnit);
  }
  __device__ uint32_t w_descriptor(int row) const { return x_descriptor(kVariant.tokens + row); }

  __device__ int header() const { return kFirstHeader + index * kHeaderBytes; }
  __device__ int scales() const { return header() + kBarrierPairBytes; }
  __device__ uint32_t full() const { return shared_address(header()); }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ void wait_full() const { ptx::mbarrier_wait(full(), parity); }
  __device__ void wait_empty() const { ptx::mbarrier_wait(empty(), parity ^ 1); }
};

__device__ __forceinline__ uint32_t partial_sums_barrier() { return shared_address(0); }

// Run by all warps, since each can initialise only one barrier at a time. The block or cluster
// synchronises afterwards.
template <Variant kVariant>
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  const Tuning& tuning = params.schedule.tuning;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (Stage<kVariant> stage{params.layout, warp}; params.layout.stages > stage.index;
         stage.index += kVariant.threads() / 32) {
      ptx::mbarrier_init(stage.full(), kVariant.stages_scales() ? 2 + 32 : 2);
      ptx::mbarrier_init(stage.empty(),
                         kVariant.consumer_warps() * tuning.cluster_m * tuning.cluster_n);
    }
    if (warp == 0) ptx::mbarrier_init(partial_sums_barrier(), 1);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
}

// Starts sum = a * b^T over one part of a stage, or adds that to `sum`.
template <Variant kVariant, int kCount>
__device__ __forceinline__ void start_product(float (&sum)[kCount], uint32_t a, uint32_t b, int part,
                                              bool accumulate = false) {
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
