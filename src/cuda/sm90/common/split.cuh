// Adds up a tile whose K is split across a cluster, with no atomics and no scratch.
//
// The consumer warps are dealt to the blocks, and a warp's sums go whole to the same warp of its
// owner, which adds them in rank order. They land in the owner's ring, after a cluster barrier has
// said that every ring is idle. Bulk copies read the sender's memory, so they need a second cluster
// barrier, at which each block arrives once its bytes are in, before any may exit.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/common/ring.cuh"

namespace ng::sm90 {

// The share of the warps that hold no sums.
template <Variant kVariant>
__device__ __forceinline__ void attend_split(const Params& params) {
  if (params.schedule.tuning.split == 1) return;
  ptx::cluster_sync_relaxed();
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_sync_relaxed();
}

// The offset of a thread's sums i to i + 3 among its warp's.
__device__ __forceinline__ int sums_offset(int i) { return i * 128 + 16 * lane_index(); }

// A vector fixes its registers' banks. With neighbours exchanged, a total lies in the other bank
// than the partial sum that is added to it, which makes the tile loop 3% faster.
template <int kSums>
__device__ __forceinline__ float4 four_sums(const float (&sums)[kSums], int i) {
  return {sums[i + 1], sums[i], sums[i + 3], sums[i + 2]};
}

template <int kSums>
__device__ __forceinline__ void write_sums(int offset, const float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    *reinterpret_cast<float4*>(shared_memory + offset + sums_offset(i)) = four_sums(sums, i);
  }
}

template <int kSums>
__device__ __forceinline__ void add_sums(int offset, int count, float (&sums)[kSums]) {
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll(kSums <= 8 ? 2 : 1)
  for (int source = 0; source < count; ++source, offset += kSums * 128) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 part = read_shared<float4>(offset + sums_offset(i));
      sums[i + 1] += part.x;
      sums[i] += part.y;
      sums[i + 3] += part.z;
      sums[i + 2] += part.w;
    }
  }
}

// Where a warp's sums wait to be sent. An owner may use the place as it likes.
template <Variant kVariant>
__device__ __forceinline__ int outbox_of(const Params& params, int warp) {
  return params.layout.output + warp * kVariant.warp_sum_bytes();
}

// Every consumer thread calls it. Returns whether this warp's `sums` are the whole, as they are
// without a split.
template <Variant kVariant, int kSums>
__device__ __forceinline__ bool add_across_cluster(const Params& params, int rank, int warp,
                                                   float (&sums)[kSums]) {
  constexpr int kBytes = kVariant.warp_sum_bytes();
  static_assert(kBytes == kSums * 128);
  const int split = params.schedule.tuning.split;
  if (split <= 1) return true;
  ptx::cluster_arrive_relaxed();
  const int owner = owner_of(params.schedule, warp);
  const bool owns = warp < params.schedule.tile_warps && owner == rank;
  const bool sends = warp < params.schedule.tile_warps && owner != rank;
  const int inbox = Stage<kVariant>::kRing + inbox_slot(warp, owner, 0) * kBytes;
  const int slot = inbox + rank * kBytes;
  const uint32_t barrier = partial_sums_barrier();
  const uint32_t target = ptx::mapa(shared_address(slot), owner);
  const uint32_t target_barrier = ptx::mapa(barrier, owner);
  if (ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(barrier, owns ? (split - 1) * kBytes : 0);

  if constexpr (kVariant.sends_in_bulk()) {
    const int outbox = outbox_of<kVariant>(params, warp);
    ptx::bar_sync<kVariant.consumer_warps()>(kConsumersBarrier);
    if (owns || sends) write_sums(owns ? slot : outbox, sums);
    ptx::fence_proxy_async();
    __syncwarp();
    ptx::cluster_wait();
    if (sends && ptx::elect_sync()) {
      ptx::cp_async_bulk_to_peer(target, shared_address(outbox), kBytes, target_barrier);
    }
  } else {
    ptx::cluster_wait();
    if (owns) write_sums(slot, sums);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      if (sends) ptx::st_async(target + sums_offset(i), four_sums(sums, i), target_barrier);
    }
  }

  if (owns) ptx::mbarrier_wait(barrier, 0);
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_arrive_relaxed();
  if (owns) add_sums(inbox, split, sums);
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_wait();
  return owns;
}

}  // namespace ng::sm90
