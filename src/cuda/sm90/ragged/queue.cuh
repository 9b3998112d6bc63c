// How a block of the ragged loop learns its tiles.
//
// One warp of a cluster's first block draws a ticket when the loaders near the end of a tile, finds
// the item, and mails it to the same warp of the other block. Each puts it in its block's queue,
// which every other warp reads. So none of those waits for the list.
#pragma once

#include <cuda.h>
#include <bit>

#include "core/divisor.hpp"
#include "core/gemm_problem.hpp"
#include "cuda/ptx/tma_prefetch.cuh"
#include "cuda/sm90/common/gating.hpp"
#include "cuda/sm90/common/loaders.cuh"
#include "cuda/sm90/ragged/layout.hpp"
#include "cuda/sm90/ragged/order.hpp"

namespace ng::sm90::ragged {

// The loop's one argument.
struct Params {
  CUtensorMap w_map;
  CUtensorMap x_maps[kTokenBoxes];
  CUtensorMap x_scale_map;  // Set if `boxed_scales` is.
  CUtensorMap out_map;
  int m;
  int n;
  int k_blocks;
  int cluster_size;  // 2 if two tiles along N go together,
  int sharers;       // and if their tokens are then loaded once.
  TilePair pair;
  int clusters;
  Divisor item_cols;
  int band_tiles;  // At most.
  int run;         // The items of most tickets.
  bool boxed_scales;
  bool evict_weights;  // L2 drops them first.
  bool early_weights;  // The first of them are asked for before the earlier grid ends.
  bool gathers;
  bool zeroes_rows;     // Those of no group.
  GemmProblem problem;  // With its list.
};

// Also launches what must come before the loop.
Status make_params(const GemmProblem& problem, int cluster_size, const Launch& launch,
                   Params& params);

// A job without tokens ends the block's work. One whose column is past N is computed from whatever
// the ring holds, and not stored.
struct Job : Tile {
  __device__ int slabs() const { return ceil_div(tokens.count, kSlab); }
};

__device__ __forceinline__ BarrierPair queue_barriers(unsigned index) {
  return ring_barriers<kQueuePairsAt, kQueueEntries>(index, shared_address(0));
}

__device__ __forceinline__ int queue_entry(unsigned index) {
  return kQueueAt + index % kQueueEntries * sizeof(int4);
}

__device__ __forceinline__ Job take_job(unsigned index) {
  queue_barriers(index).wait_full();
  const int4 entry = read_shared<int4>(queue_entry(index));
  ptx::mbarrier_arrive(queue_barriers(index).empty());
  return {{{entry.x, entry.y, entry.z}, entry.w}};
}

// Run by a whole warp, once the earlier grid is complete.
template <class Visit>
__device__ __forceinline__ void for_each_job(Visit&& visit) {
#pragma unroll 1
  for (unsigned index = 0;; ++index) {
    const Job job = take_job(index);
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
           params.pair.weight_row(col, 0)}};
}

// Run by one lane.
__device__ __forceinline__ void enqueue(unsigned index, const int4& entry) {
  queue_barriers(index).wait_empty();
  *reinterpret_cast<int4*>(shared_memory + queue_entry(index)) = entry;
  ptx::mbarrier_arrive(queue_barriers(index).full());
}

// The mailbox is free, since the other block has asked for this job.
__device__ __forceinline__ void publish(const Params& params, unsigned index, const Job& job) {
  if (lane_index() != 0) return;
  const int4 entry{job.tokens.group, job.tokens.row, job.tokens.count, job.col};
  if (params.cluster_size > 1) {
    const int4 neighbour{entry.x, entry.y, entry.z, entry.w + params.pair.offset};
    ptx::st_async(ptx::mapa(shared_address(kMailboxAt), 1), std::bit_cast<float4>(neighbour),
                  ptx::mapa(shared_address(kMailBarrierAt), 1));
  }
  enqueue(index, entry);
}

// Run by the second block of a cluster.
__device__ __forceinline__ void receive_jobs() {
  const uint32_t mail = shared_address(kMailBarrierAt);
#pragma unroll 1
  for (unsigned index = 0;; ++index) {
    if (lane_index() == 0) ptx::mbarrier_arrive_expect_tx(mail, sizeof(int4));
    ptx::mbarrier_wait(mail, index % 2);
    int4 entry{};
    if (lane_index() == 0) {
      entry = read_shared<int4>(kMailboxAt);
      enqueue(index, entry);
    }
    if (uniform(entry.z) == 0) return;
  }
}

// A block starts as soon as one of the earlier grid ends, while that grid's last tiles leave memory
// half idle. This asks L2 for the weights of the first ticket, as many as the ring would hold.
__device__ __forceinline__ void prefetch_weights(const Params& params, int tiles,
                                                 const Tickets& tickets, int ticket) {
  constexpr int kStages = kRingUnits / (1 + kWeightUnits);
  const uint64_t policy = ptx::createpolicy(params.evict_weights);
#pragma unroll 1
  for (int left = kStages, i = 0; left > 0 && i < tickets.items(ticket); ++i) {
    const Job job = find_job(params, tiles, tickets.item(ticket) + i);
    const int stages = min(left, params.k_blocks);
    left -= stages;
    if (!ptx::elect_sync()) continue;
#pragma unroll 1
    for (int box = 0; box < stages * params.cluster_size; ++box) {
      const int rank = box < stages ? 0 : 1;
      ptx::tma_prefetch(
          params.w_map,
          {(box - rank * stages) * kStageRowBytes, job.col + rank * params.pair.offset,
           layer_of(params.problem.w.codes, job)},
          policy);
    }
  }
}

// A cluster's first ticket is its own number. Each ticket that names an item leads to one more
// draw, so the last draw returns the counter to 0.
__device__ __forceinline__ void deal_jobs(const Params& params, ptx::Successor successor) {
  if (!params.early_weights) ptx::follow_earlier_grid(successor);
  const int tiles = *params.problem.grouping.list.size;
  const Tickets tickets(tiles * params.item_cols.value(), params.clusters / 2, params.run);
  int ticket = static_cast<int>(blockIdx.x) / params.cluster_size;
  if (params.early_weights) {
    if (ticket < tickets.count()) prefetch_weights(params, tiles, tickets, ticket);
    ptx::follow_earlier_grid(successor);
  }
  unsigned published = 0;
  unsigned asked = 0;
  const auto await_request = [&] {
    __syncwarp();
    if (asked < published) ptx::mbarrier_wait(shared_address(kWantedBarrierAt), asked++ % 2);
  };
  const auto draw = [&] {
    uint32_t* drawn = params.problem.grouping.list.drawn;
    return lane_index() == 0 ? static_cast<int>(atomicInc(drawn, tickets.count() - 1)) : 0;
  };
#pragma unroll 1
  while (ticket < tickets.count()) {
    // Long tiles are drawn at the last moment, so that the first cluster to be free has the next.
    const int items = tickets.items(ticket);
    int next = items > 1 ? draw() : 0;
#pragma unroll 1
    for (int i = 0; i < items; ++i) {
      Job job = find_job(params, tiles, tickets.item(ticket) + i);
      job.tokens = tickets.share(ticket, job.tokens);
      if (job.tokens.count == 0) break;
      await_request();
      publish(params, published++, job);
    }
    if (items == 1) {
      if (params.run == 1) await_request();
      next = draw();
    }
    ticket = params.clusters + uniform(next);
  }
  await_request();
  publish(params, published, {});
}

__device__ __forceinline__ void fill_queue(const Params& params, int rank,
                                           ptx::Successor successor) {
  if (rank == 0) return deal_jobs(params, successor);
  ptx::follow_earlier_grid(successor);
  receive_jobs();
}

}  // namespace ng::sm90::ragged
