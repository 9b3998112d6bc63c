// How a block of the ragged loop learns its tiles.
//
// One warp of a cluster's first block draws a ticket when the loaders near the end of a tile, finds
// the item, and puts it in each block's queue. No other warp waits for the list. An entry needs no
// release: the loader is at most six stages, and so six tiles, ahead of the consumers, and they are
// at most two tiles ahead of the storing warp.
#pragma once

#include <bit>

#include "cuda/sm90/ragged_order.hpp"
#include "cuda/sm90/ragged_params.cuh"
#include "cuda/sm90/ring.cuh"

namespace ng::sm90::ragged {

// A job without tokens ends the block's work. One whose column is past N is computed from whatever
// the ring holds, and not stored.
struct Job : Tile {
  __device__ int slabs() const { return ceil_div(tokens.count, kSlab); }
};

__device__ __forceinline__ uint32_t queue_barrier(unsigned job) {
  return shared_address(kQueueBarriersAt + job % kQueueEntries * 8);
}

__device__ __forceinline__ int queue_entry(unsigned job) {
  return kQueueAt + job % kQueueEntries * 16;
}

__device__ __forceinline__ void await_job(unsigned index) {
  ptx::mbarrier_wait(queue_barrier(index), index / kQueueEntries % 2);
}

// For a consumer warp. The barriers at which it hands over its output cover its lanes' reads.
__device__ __forceinline__ TokenTile tokens_of_job(unsigned index) {
  await_job(index);
  const int4 entry = read_shared<int4>(queue_entry(index));
  return {entry.x, entry.y, entry.z};
}

// Run by a whole warp, once the earlier grid is complete.
template <class Visit>
__device__ __forceinline__ void for_each_job(Visit&& visit) {
#pragma unroll 1
  for (unsigned index = 0;; ++index) {
    await_job(index);
    int4 entry{};
    if (lane_index() == 0) entry = read_shared<int4>(queue_entry(index));
    const Job job{{{uniform(entry.x), uniform(entry.y), uniform(entry.z)}, uniform(entry.w)}};
    if (job.tokens.count == 0) return;
    visit(job);
  }
}

// Run by each block's loader, once for each job.
__device__ __forceinline__ void ask_for_next_job(const Params& params) {
  const uint32_t wanted = shared_address(kWantedBarrierAt);
  if (lane_index() == 0) {
    ptx::mbarrier_arrive_cluster(params.cluster_size > 1 ? ptx::mapa(wanted, 0) : wanted);
  }
}

__device__ __forceinline__ Job find_job(const Params& params, int tiles, int item) {
  const int index = item / params.item_cols;
  const int window = index / kWindow * kWindow;
  const TokenTile own = params.problem.grouping.list.tiles[min(window + lane_index(), tiles - 1)];
  const int lane = index - window;
  const int group = __shfl_sync(~0U, own.group, lane);
  const uint32_t others = __ballot_sync(~0U, own.group != group || window + lane_index() >= tiles);
  // std::countr_zero compiles for the device, but always gives 32 there.
  const int begin = kWindow - __clz(others & ((1U << lane) - 1));
  const int end = others >> lane == 0 ? kWindow : lane + __ffs(others >> lane) - 1;
  const Band band = band_of(lane, begin, end, params.band_tiles);
  const unsigned within = item - (window + band.first) * params.item_cols.value();
  const int col = within / band.height;
  const int holder = band.first + within - col * band.height;
  return {{{group, __shfl_sync(~0U, own.row, holder), __shfl_sync(~0U, own.count, holder)},
           col * params.cluster_size * kVariant.rows}};
}

__device__ __forceinline__ void publish(const Params& params, unsigned index, const Job& job) {
  if (lane_index() != 0) return;
  int4 entry{job.tokens.group, job.tokens.row, job.tokens.count, job.col};
  *reinterpret_cast<int4*>(shared_memory + queue_entry(index)) = entry;
  ptx::mbarrier_arrive(queue_barrier(index));
  if (params.cluster_size == 1) return;
  entry.w += kVariant.rows;
  const uint32_t barrier = ptx::mapa(queue_barrier(index), 1);
  ptx::mbarrier_arrive_expect_tx_cluster(barrier, sizeof(entry));
  ptx::st_async(ptx::mapa(shared_address(queue_entry(index)), 1), std::bit_cast<float4>(entry),
                barrier);
}

// A cluster's first ticket is its own number. Each ticket that names an item leads to one more
// draw, so the last draw returns the counter to 0.
__device__ __forceinline__ void deal_jobs(const Params& params) {
  const int tiles = *params.problem.grouping.list.size;
  const Tickets tickets(tiles * params.item_cols.value(), params.clusters / 2);
  int ticket = static_cast<int>(blockIdx.x) / params.cluster_size;
  unsigned index = 0;
#pragma unroll 1
  while (ticket < tickets.count()) {
    Job job = find_job(params, tiles, tickets.item(ticket));
    job.tokens = tickets.share(ticket, job.tokens);
    if (job.tokens.count > 0) {
      publish(params, index, job);
      __syncwarp();
      ptx::mbarrier_wait(shared_address(kWantedBarrierAt), index++ % 2);
    }
    if (lane_index() == 0)
      ticket = atomicInc(params.problem.grouping.list.drawn, tickets.count() - 1);
    ticket = params.clusters + uniform(ticket);
  }
  publish(params, index, {});
}

}  // namespace ng::sm90::ragged
