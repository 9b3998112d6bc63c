// The ragged loop for an expert layer's first GEMM: finishers (finisher.cuh) apply the activation,
// and the tokens may be gathered (gather.cuh). The queue, the ring and the main loop are those of
// kernel.cu. Both blocks of a cluster have the same jobs, whether or not they share loads.
//
// The finishers of both blocks return the ring's end to each loader. Before its consumers end, they
// wait for the last tile's `empty` barrier, after which nothing reads or signals this block.
#include "cuda/sm90/ragged/consumer.cuh"
#include "cuda/sm90/ragged/plan.hpp"

namespace ng::sm90::ragged {
namespace {

__device__ __forceinline__ void finish_jobs(const Params& params, int warp) {
  constexpr int kUpperTokens = 2 * kSlab;
  const Gating& gating = params.problem.gating;
  const Turns turns = turns_of(gating.activation.has_gate(), pair_rank(), warp, kFinisherWarps);
  const uint32_t returned = shared_address(kReturnedBarrierAt);
  unsigned index = 0;
  unsigned loans = 0;
  for_each_job([&](const Job& job) {
    const TokenTile tile{uniform(job.tokens.group), uniform(job.tokens.row),
                         uniform(job.tokens.count)};
    const int slabs = ceil_div(tile.count, kSlab);
    const int col = params.pair.out_col(gating.activation, uniform(job.col), pair_rank());
    const BarrierPair tiles = tile_barriers(index++, shared_address(0));
    await_tiles(tiles);
    // The tallest tile's last two slabs go first, since the ring may want their room.
    int end = tile.count;
#pragma unroll 1
    for (int begin = slabs == kMaxSlabs ? kUpperTokens : 0; end > 0; end = begin, begin = 0) {
      if (begin + turns.first < end) {
        finish_tokens(params.problem.epilogue.out, gating,
                      {tile.group, tile.row + begin, end - begin}, begin, col, turns,
                      [&](int token, int sum) { return tile_offset(slabs, token, sum); });
      }
      if (begin > 0) arrive_in_pair(returned);
    }
    // Each phase must be waited for, and the loaders skip those that they do not need.
    if (slabs == kMaxSlabs) ptx::mbarrier_wait(returned, loans++ % 2);
    arrive_in_pair(tiles.empty());
  });
}

__device__ __forceinline__ void run_helper(const Params& params, int helper,
                                           ptx::Successor successor) {
  if (helper == 3) return fill_queue(params, pair_rank(), successor);
  ptx::follow_earlier_grid(successor);
  if (params.gathers) {
    if (helper < kGatherWarps) return load_operands<Tokens::kGathered>(params, helper);
    load_scales<true>(params);
  } else if (helper == 0 && params.sharers > 1) {
    load_operands<Tokens::kShared>(params, pair_rank());
  } else if (helper == 0) {
    load_operands<Tokens::kOwn>(params, pair_rank());
  } else if (helper == 1) {
    load_scales<false>(params);
  }
}

constexpr int kThreads = kVariant.threads() + 32 * kFinisherWarps;

__global__ void __launch_bounds__(kThreads, 1)
    gated_ragged_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  const int warp = uniform(threadIdx.x / 32);
  initialise_barriers<true>(params, warp);
  if (const int finisher = warp - kVariant.threads() / 32; finisher >= 0) {
    ptx::setmaxnreg_dec<40>();
    ptx::follow_earlier_grid(successor);
    finish_jobs(params, finisher);
  } else if (warp >= kVariant.consumer_warps()) {
    ptx::setmaxnreg_dec<40>();
    run_helper(params, warp - kVariant.consumer_warps(), successor);
  } else {
    ptx::setmaxnreg_inc<216>();
    ptx::follow_earlier_grid(successor);
    consume_jobs<true>(params, warp);
  }
}

}  // namespace

Status launch_gated(const GemmProblem& problem, bool multicast, const Launch& launch) {
  Params params{};
  NG_TRY(make_params(problem, 2, launch, params));
  params.sharers = multicast ? 2 : 1;
  const cuda::Grid grid{int64_t{params.clusters} * 2, kThreads, kSharedBytes, 2};
  return cuda::launch_kernel<gated_ragged_kernel>(grid, launch, params);
}

}  // namespace ng::sm90::ragged
