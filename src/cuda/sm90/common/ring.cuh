// The rings between a block's loader warps and its consumers: one of stages and one of scales.
//
// A stage's `full` barrier takes one arrival from the weight loader and one from the token loader,
// each with its bytes. Its `empty` barrier takes one from every consumer warp of every block that
// shares the loads. A slot of scales is filled by the lanes of the scale loader, and emptied by the
// block's own consumer warps. They say so on a named barrier, which covers every lane's reads at
// the price of one arrival. One lane's arrival on an mbarrier would do, but racecheck cannot follow
// it.
#pragma once

#include <bit>

#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/waits.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/common/params.cuh"

namespace ng::sm90 {

using ptx::shared_at;
using ptx::uniform;

extern __shared__ __align__(1024) uint8_t shared_memory[];

__device__ __forceinline__ uint32_t shared_address(int offset) {
  return ptx::address_of(shared_memory) + offset;
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The same as shared_address(0). ptxas would work that out anew inside a loop, from a special
// register that is slow to read.
__device__ __forceinline__ uint32_t kept_base() { return uniform(shared_address(0)); }

// The named barriers: one of a kind, or the first of one for each buffer.
enum NamedBarrier {
  kConsumersBarrier = 0,
  kLoaderStart = 1,
  kScalesRead = kLoaderStart + kLoaderWarps,
  kOutputFull = kScalesRead + 3,
  kOutputEmpty = kOutputFull + 4,
};

// Guards one buffer. `parity` is that of the buffer's present use.
struct BarrierPair {
  int offset;
  int parity;
  uint32_t base = shared_address(0);

  __device__ uint32_t full() const { return base + offset; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ bool is_full() const { return ptx::mbarrier_test_wait(full(), parity); }
  __device__ void wait_full() const { ptx::mbarrier_wait(full(), parity); }
  // For the consumers of the tile and dense loops, whom the weight loader watches.
  __device__ void wait_full_watched() const { ptx::mbarrier_wait_watched(full(), parity); }
  __device__ void wait_empty() const { ptx::mbarrier_wait(empty(), parity ^ 1); }
};

// Those of the `use`-th filling of a ring of `kSize` buffers.
template <int kFirstPair, int kSize>
__device__ __forceinline__ BarrierPair ring_barriers(unsigned use, uint32_t base) {
  return {static_cast<int>(kFirstPair + use % kSize * kPairBytes),
          static_cast<int>(use / kSize % 2), base};
}

// One arrival for the warp, after all that its lanes have done.
__device__ __forceinline__ void arrive_as_warp(uint32_t barrier) {
  __syncwarp();
  if (ptx::elect_sync()) ptx::mbarrier_arrive(barrier);
}

// Gives a warp's arrival on a stage's `empty` barrier to each block that shares the loads: lane r
// tells block r of the cluster.
class StageReleaser {
 public:
  __device__ StageReleaser(uint32_t base, int sharers)
      : releases_(lane_index() < sharers),
        peer_base_(sharers > 1 && releases_ ? ptx::mapa(base, lane_index()) : base) {}

  __device__ __forceinline__ void operator()(const BarrierPair& stage) const {
    __syncwarp();
    if (releases_) ptx::mbarrier_arrive_cluster(peer_base_ + stage.offset + 8);
  }

 private:
  const bool releases_;
  const uint32_t peer_base_;
};

// A position in a ring. It runs on across tiles.
template <int kFirstPair>
struct Position {
  int index = 0;
  int parity = 0;
  uint32_t base = shared_address(0);

  __device__ BarrierPair barriers() const {
    return {kFirstPair + index * kPairBytes, parity, base};
  }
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

  __device__ Stage(const SharedLayout& layout, uint32_t base)
      : Position{.base = base}, layout(layout) {}
  __device__ void advance() {
    Position::advance(layout.stages);
    descriptor += (index == 0 ? 1 - layout.stages : 1) * (bytes() / kDescriptorUnit);
  }

  __device__ static uint32_t first_descriptor() {
    return descriptor_address(shared_address(kRing));
  }
  __device__ int bytes() const { return bytes(layout); }
  __device__ static int bytes(const SharedLayout& layout) {
    return kVariant.streams() ? layout.stage_bytes : kTokenBytes + kVariant.rows * kStageRowBytes;
  }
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
  __device__ explicit ScaleReader(uint32_t base) : slot_{{.base = base}} {}

  // Returns their address.
  __device__ uint32_t acquire() const {
    if (stage_ == 0) slot_.barriers().wait_full();
    return slot_.base + slot_.offset(stage_);
  }

  __device__ void release(bool ends_tile, int stages = 1) {
    stage_ += stages;
    if (stage_ < ScaleSlot<kVariant>::kStages && !ends_tile) return;
    ptx::bar_arrive<kVariant.consumer_warps() + 1>(kScalesRead + slot_.index);
    slot_.advance();
    stage_ = 0;
  }

 private:
  ScaleSlot<kVariant> slot_;
  int stage_ = 0;
};

// The same for the tile loop, whose sizes are powers of two, so that it moves without a branch. The
// stream loop's three slots would cost a division.
template <Variant kVariant>
class ScaleCursor {
 public:
  __device__ explicit ScaleCursor(uint32_t base) : base_(base) {}

  __device__ uint32_t address() const {
    return base_ + Slot::kFirst + stage_ % kSize * Slot::kStageBytes;
  }
  __device__ BarrierPair barriers() const {
    return {kScaleBarriers + slot() * kPairBytes, static_cast<int>(stage_ / kSize % 2), base_};
  }

  __device__ int slot() const { return stage_ % kSize / Slot::kStages; }

  // The stages lie in one slot.
  __device__ void advance(int stages, bool ends_tile) {
    stage_ = ((stage_ + stages - 1) | (ends_tile ? Slot::kStages - 1 : 0)) + 1;
  }
  __device__ void release_if_left(int slot) const {
    ptx::bar_arrive<kVariant.consumer_warps() + 1>(kScalesRead + slot, stage_ % Slot::kStages == 0);
  }
  __device__ void release(int stages, bool ends_tile) {
    const int read = slot();
    advance(stages, ends_tile);
    release_if_left(read);
  }

 private:
  using Slot = ScaleSlot<kVariant>;
  static constexpr unsigned kSize = std::max(1, Slot::kSlots* Slot::kStages);
  static_assert(std::has_single_bit(kSize));

  const uint32_t base_;
  unsigned stage_ = 0;
};

__device__ __forceinline__ uint32_t partial_sums_barrier() { return shared_address(0); }

template <Variant kVariant>
__device__ __forceinline__ bool shares_loads(const Params& params) {
  return !kVariant.streams() && params.schedule.sharers > 1;
}

// Run by the consumer warps, each of which can initialise only one barrier at a time. The loaders
// meanwhile find their first tile, and none waits for another.
template <Variant kVariant>
__device__ __forceinline__ void initialise_barriers(const Params& params, int warp) {
  constexpr int kWarps = kVariant.consumer_warps();
  if (ptx::elect_sync()) {
    const int emptiers = kWarps * (kVariant.streams() ? 1 : params.schedule.sharers);
#pragma unroll 1
    for (int stage = kWarps - 1 - warp; stage < params.layout.stages; stage += kWarps) {
      const BarrierPair pair{kStageBarriers + stage * kPairBytes, 0};
      ptx::mbarrier_init(pair.full(), 2);
      ptx::mbarrier_init(pair.empty(), emptiers);
    }
    if (warp < 3) ptx::mbarrier_init(shared_address(kScaleBarriers + warp * kPairBytes), 32);
    if (warp == 3) ptx::mbarrier_init(partial_sums_barrier(), kWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
#pragma unroll
  for (int loader = 0; loader < kVariant.loaders(); ++loader) {
    ptx::bar_arrive<kWarps + 1>(kLoaderStart + loader);
  }
  if (shares_loads<kVariant>(params)) ptx::cluster_sync_relaxed();
  ptx::bar_sync<kWarps>(kConsumersBarrier);
}

// The other warps' part in that. Each begins with `expect_barriers`, and calls `await_barriers`
// before it uses one.
template <Variant kVariant>
__device__ __forceinline__ void expect_barriers(const Params& params) {
  if (shares_loads<kVariant>(params)) ptx::cluster_arrive_relaxed();
}

template <Variant kVariant>
__device__ __forceinline__ void await_barriers(const Params& params, int helper) {
  if (helper < kVariant.loaders()) {
    ptx::bar_sync<kVariant.consumer_warps() + 1>(kLoaderStart + helper);
  }
  if (shares_loads<kVariant>(params)) ptx::cluster_wait();
}

// Starts sum = a * b^T over one part of a stage, or adds that to `sum`.
template <Variant kVariant, int kCount>
__device__ __forceinline__ void start_product(float (&sum)[kCount], uint32_t a, uint32_t b,
                                              int part, bool accumulate = false) {
  constexpr int kSteps = 4 / kVariant.recipe().parts;
  constexpr ng_dtype kOperand = kVariant.recipe().w.dtype();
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

// Offset, from a stage's scales, of those for the tokens in one part.
template <Variant kVariant>
__device__ __forceinline__ int x_scale_offset(int part) {
  constexpr int kCount = kVariant.recipe().x_scales();
  return 4 * (part % kCount) * kVariant.tokens;
}

// Offset, from a stage's scales, of the one for weight row `row` of the tile.
template <Variant kVariant>
__device__ __forceinline__ int w_scale_offset(int part, unsigned row) {
  constexpr int kPerPart = kVariant.w_scales_per_part();
  constexpr unsigned kStep = kVariant.w_scale_step();
  constexpr int kOfTokens = kVariant.recipe().x_scales() * kVariant.tokens;
  return 4 * (kOfTokens + part * kPerPart + row / kStep);
}

}  // namespace ng::sm90
