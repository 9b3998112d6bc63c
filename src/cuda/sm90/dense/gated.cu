// The dense loop with an activation: its consumers hand their tiles to finishers (finisher.cuh),
// which follow them in the block. The loaders and the main loop are those of kernel.cu.
//
// A block's last tile has no other to hide behind, so its consumers join the finishers, in the same
// code. That would be cold if the tile is also the first, so the finishers start with a rehearsal,
// which stores nothing. The cluster's barrier keeps each block until the other has read its tile.
#include "cuda/sm90/dense/consumer.cuh"
#include "cuda/sm90/dense/plan.hpp"

namespace ng::sm90::dense {
namespace {

__device__ __forceinline__ bool is_last(const Order& order, int item) {
  return item >= order.items - order.clusters;
}

// Where a warp starts to finish.
struct Start {
  int warp;  // The finishers, and then the consumers.
  int item;
  int parity;
};

template <Design kDesign>
__device__ __forceinline__ void finish_tiles(const Params& params, Start start) {
  const Activation& activation = params.gating.activation;
  auto [warp, item, parity] = start;
  bool rehearses = warp < kFinisherWarps;
#pragma unroll 1
  for (;; rehearses = false) {
    const BarrierPair tiles{kTileBarriers, parity};
    const Origin tile = origin_of<kDesign>(params, item);
    const bool is_joined = is_last(params.order, item) && !rehearses;
    const int warps = kFinisherWarps + (is_joined ? kDesign.consumer_warps() : 0);
    const TokenTile tokens{0, tile.row, rehearses ? 0 : min(params.m - tile.row, kDesign.tokens)};
    if (!rehearses) await_tiles(tiles);
    finish_tokens(params.epilogue.out, params.gating, tokens, 0,
                  params.pair.out_col(activation, tile.col, pair_rank()),
                  turns_of(activation.has_gate(), pair_rank(), warp, warps),
                  [](int token, int col) { return tile_offset(kDesign, token, col); });
    if (is_joined) return;
    arrive_in_pair(tiles.empty());
    if (rehearses) continue;
    item += params.order.clusters;
    parity ^= 1;
  }
}

template <Design kDesign>
__device__ __forceinline__ Start consume_tiles(const Params& params, int warp,
                                               ptx::Successor successor) {
  Consumer<kDesign> consumer(params, warp);
  ptx::follow_earlier_grid(successor);
#pragma unroll 1
  for (int item = params.order.first_item(blockIdx.x);; item += params.order.clusters) {
    consumer.compute(origin_of<kDesign>(params, item));
    if (is_last(params.order, item)) return {kFinisherWarps + warp, item, consumer.last_parity()};
  }
}

template <size_t kIndex>
__global__ void __launch_bounds__(kGatedDesigns[kIndex].block_threads(), 1)
    gated_dense_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Design kDesign = kGatedDesigns[kIndex];
  constexpr int kFirstFinisher = kHelperWarps + kDesign.consumer_warps();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kHelperWarps) {
    Start start{warp - kFirstFinisher, params.order.first_item(blockIdx.x), 0};
    if (warp >= kFirstFinisher) {
      ptx::setmaxnreg_dec<kDesign.finisher_registers()>();
      ptx::cluster_sync_relaxed();
      ptx::griddepcontrol_wait();
    } else {
      initialise_barriers<kDesign>(params, warp - kHelperWarps);
      prefetch_weights<kDesign>(params);
      ptx::setmaxnreg_inc<kDesign.consumer_registers()>();
      start = consume_tiles<kDesign>(params, warp - kHelperWarps, successor);
      ptx::setmaxnreg_dec<kDesign.finisher_registers()>();
    }
    finish_tiles<kDesign>(params, start);
    ptx::cluster_sync_relaxed();
  } else {
    run_helper<kDesign>(params, warp);
    ptx::cluster_sync_relaxed();
  }
}

}  // namespace

Status launch_gated(const GemmProblem& problem, size_t index, bool multicast,
                    const Launch& launch) {
  Params params{};
  NG_TRY(make_params(problem, kGatedDesigns[index], kGatedCluster, launch, params));
  params.pair = tile_pair(problem);
  params.shares_tokens = multicast;
  params.gating = problem.gating;
  const cuda::Grid grid = grid_of(kGatedDesigns[index], params.order);
  return cuda::with_index<kGatedDesigns.size()>(index, [&](auto known) {
    return cuda::launch_kernel<gated_dense_kernel<known>>(grid, launch, params);
  });
}

}  // namespace ng::sm90::dense
