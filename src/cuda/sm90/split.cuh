// Adds up a tile whose K is split across a cluster, with no atomics and no scratch.
//
// After a cluster barrier, which says that every ring is idle, each block puts its partial sums
// into the ring of their owner. The owner's barrier counts its own warps and its peers' bytes, and
// it then adds the sums in rank order. Bulk copies read the sender's memory, so they need a second
// cluster barrier, at which each block arrives once its bytes are in, before any may exit.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/ring.cuh"

namespace ng::sm90 {

// The share of the warps that hold no sums.
template <Variant kVariant>
__device__ __forceinline__ void attend_split(const Params& params) {
  if (params.schedule.tuning.split == 1) return;
  ptx::cluster_sync_relaxed();
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_sync_relaxed();
}

inline constexpr int kVectorBytes = 32 * 16;  // Four sums from each lane.

template <Variant kVariant, int kSums>
__device__ __forceinline__ void send_partial_sums(const Params& params, const UnitDeal& deal,
                                                  int rank, int warp, int pieces,
                                                  const float (&partial)[kSums]) {
  constexpr int kUnitSums = kVariant.unit_sums();
  constexpr int kUnitBytes = unit_bytes(kVariant);
  const auto slot = [&](int unit) {
    return Stage<kVariant>::kRing + deal.slot(unit, rank) * kUnitBytes;
  };
  const auto outbox = [&](int unit) { return params.layout.output + unit * kUnitBytes; };
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    if (i / kUnitSums >= pieces) break;
    const int unit = deal.unit(warp, i / kUnitSums);
    const int owner = deal.owner(unit);
    const int within = i % kUnitSums / 4 * kVectorBytes + 16 * lane_index();
    const float4 sums{partial[i], partial[i + 1], partial[i + 2], partial[i + 3]};
    if (owner == rank || kVariant.sends_in_bulk()) {
      *reinterpret_cast<float4*>(shared_memory + (owner == rank ? slot(unit) : outbox(unit)) +
                                 within) = sums;
    } else {
      ptx::st_async(ptx::mapa(shared_address(slot(unit) + within), owner), sums,
                    ptx::mapa(partial_sums_barrier(), owner));
    }
  }
  if constexpr (kVariant.sends_in_bulk()) {
    ptx::fence_proxy_async();
    __syncwarp();
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      const int unit = deal.unit(warp, piece);
      const int owner = deal.owner(unit);
      if (owner != rank && ptx::elect_sync()) {
        ptx::cp_async_bulk_to_peer(ptx::mapa(shared_address(slot(unit)), owner),
                                   shared_address(outbox(unit)), kUnitBytes,
                                   ptx::mapa(partial_sums_barrier(), owner));
      }
    }
  }
}

// Every consumer thread calls it. The first `pieces` units of each working warp's sums count, and
// `finish(warp, piece, sums)` gets those that this warp has added up.
template <Variant kVariant, int kSums, class Finish>
__device__ __forceinline__ void add_across_cluster(const Params& params, int rank, int warp,
                                                   int pieces, const float (&partial)[kSums],
                                                   Finish&& finish) {
  constexpr int kUnitSums = kVariant.unit_sums();
  constexpr int kUnitBytes = unit_bytes(kVariant);
  const UnitDeal deal(params.schedule, pieces);
  const int split = deal.split.value();
  const uint32_t barrier = partial_sums_barrier();
  const int lane_offset = Stage<kVariant>::kRing + 16 * lane_index();

  ptx::cluster_sync_relaxed();
  if (warp < deal.warps.value())
    send_partial_sums<kVariant>(params, deal, rank, warp, pieces, partial);
  __syncwarp();
  if (ptx::elect_sync()) {
    ptx::mbarrier_arrive_expect_tx(barrier,
                                   warp == 0 ? deal.owned_by(rank) * (split - 1) * kUnitBytes : 0);
  }
  ptx::mbarrier_wait(barrier, 0);
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_arrive_relaxed();

#pragma unroll 1
  for (int slot = warp * split; slot + rank < deal.units;
       slot += kVariant.consumer_warps() * split) {
    float sums[kUnitSums] = {};
#pragma unroll
    for (int source = 0; source < NG_MAX_CLUSTER; ++source) {
      if (source % 4 == 0 && source >= split) break;
#pragma unroll
      for (int i = 0; i < kUnitSums; i += 4) {
        const int offset = lane_offset + (slot + source) * kUnitBytes + i / 4 * kVectorBytes;
        const float4 part = source < split ? read_shared<float4>(offset) : float4{};
        sums[i] += part.x;
        sums[i + 1] += part.y;
        sums[i + 2] += part.z;
        sums[i + 3] += part.w;
      }
    }
    finish((slot + rank) % deal.warps, (slot + rank) / deal.warps, sums);
  }
  if constexpr (kVariant.sends_in_bulk()) ptx::cluster_wait();
}

}  // namespace ng::sm90
