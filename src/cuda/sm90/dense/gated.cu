// The dense loop with an activation: its consumers hand their tiles to finishers (finisher.cuh),
// which follow them in the block. The loaders and the main loop are those of kernel.cu.
//
// A block's last tile has no other to hide behind, so its consumers take turns at it too. The
// cluster's barrier then keeps each block until the other has read its tile.
#include "cuda/sm90/dense/consumer.cuh"
#include "cuda/sm90/dense/plan.hpp"

namespace ng::sm90::dense {
namespace {

__device__ __forceinline__ bool is_last(const Order& order, int item) {
  return item >= order.items - order.clusters;
}

// `warp` counts the finishers and then the consumers.
template <Design kDesign>
__device__ __forceinline__ void finish_item(const Params& params, int item, int warp,
                                            const BarrierPair& tiles) {
  const Activation& activation = params.gating.activation;
  const Origin tile = origin_of<kDesign>(params, item);
  const int warps = kFinisherWarps + (is_last(params.order, item) ? kDesign.consumer_warps() : 0);
  const TokenTile tokens{0, tile.row, min(params.m - tile.row, kDesign.tokens)};
  await_tiles(tiles);
  finish_tokens(params.epilogue.out, params.gating, tokens, 0,
                params.pair.out_col(activation, tile.col, pair_rank()),
                turns_of(activation.has_gate(), pair_rank(), warp, warps),
                [](int token, int col) { return tile_offset(kDesign, token, col); });
}

template <Design kDesign>
__device__ __forceinline__ void run_finisher(const Params& params, int warp) {
  ptx::cluster_sync_relaxed();
  ptx::griddepcontrol_wait();
  BarrierPair tiles{kTileBarriers, 0};
#pragma unroll 1
  for (int item = params.order.first_item(blockIdx.x);; item += params.order.clusters) {
    finish_item<kDesign>(params, item, warp, tiles);
    if (is_last(params.order, item)) return;
    arrive_in_pair(tiles.empty());
    tiles.parity ^= 1;
  }
}

template <Design kDesign>
__device__ __forceinline__ void run_consumer(const Params& params, int warp,
                                             ptx::Successor successor) {
  Consumer<kDesign> consumer(params, warp);
  ptx::follow_earlier_grid(successor);
  int item = params.order.first_item(blockIdx.x);
#pragma unroll 1
  for (;; item += params.order.clusters) {
    consumer.compute(origin_of<kDesign>(params, item));
    if (is_last(params.order, item)) break;
  }
  finish_item<kDesign>(params, item, kFinisherWarps + warp, consumer.last_tile_barriers());
}

template <size_t kIndex>
__global__ void __launch_bounds__(kGatedDesigns[kIndex].block_threads(), 1)
    gated_dense_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  constexpr Design kDesign = kGatedDesigns[kIndex];
  constexpr int kFirstFinisher = kHelperWarps + kDesign.consumer_warps();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kFirstFinisher) {
    ptx::setmaxnreg_dec<kDesign.finisher_registers()>();
    run_finisher<kDesign>(params, warp - kFirstFinisher);
    ptx::cluster_sync_relaxed();
  } else if (warp >= kHelperWarps) {
    initialise_barriers<kDesign>(params, warp - kHelperWarps);
    ptx::setmaxnreg_inc<kDesign.consumer_registers()>();
    run_consumer<kDesign>(params, warp - kHelperWarps, successor);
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
