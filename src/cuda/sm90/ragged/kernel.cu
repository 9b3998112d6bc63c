// The ragged loop: out = x * w^T by groups in block FP8, for tiles that differ in height from one
// slab of 64 tokens to four, since an expert's tokens fill a tall tile only in part.
//
// A tile costs in proportion to its slabs. The two consumer warpgroups take whole slabs in turn and
// share an odd one by columns; a shorter tile's stages are smaller, so the ring holds more of them
// (layout.hpp); and clusters take tiles as they become free (queue.cuh), the last ones halved. It
// adds the same terms in the same order as the tile loop, whichever block has the tile.
//
// Consumers wait on the `full` barriers of the queue, the scales and the stages, and for the
// storing warp to free their buffers (output.cuh). The loaders wait on the `empty` ones, and for
// the ring's end, which the tallest tile lends to its output (loaders.cuh).
//
// It has no bias, alpha or addend, and leaves a call with one to the tile loop: every step would be
// compiled for each height, and the consumers would have to keep a tile's place in registers. An
// activation is the work of other warps (gated.cu).
#include "cuda/launch.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/schedule.hpp"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/ragged/consumer.cuh"
#include "cuda/sm90/ragged/plan.hpp"

namespace ng::sm90::ragged {
namespace {

__global__ void __launch_bounds__(kVariant.threads(), 1)
    ragged_kernel(const __grid_constant__ Params params, const ptx::Successor successor) {
  const int warp = uniform(threadIdx.x / 32);
  initialise_barriers<false>(params, warp);
  if (const int helper = warp - kVariant.consumer_warps(); helper >= 0) {
    ptx::setmaxnreg_dec<56>();
    const int rank = static_cast<int>(blockIdx.x) % params.cluster_size;
    if (helper == 3) return fill_queue(params, rank, successor);
    ptx::follow_earlier_grid(successor);
    if (helper == 0 && params.cluster_size > 1) {
      load_operands<Tokens::kShared>(params, rank);
    } else if (helper == 0) {
      load_operands<Tokens::kOwn>(params, rank);
    } else if (helper == 1) {
      load_scales<false>(params);
    } else {
      store_jobs(params);
    }
  } else {
    ptx::setmaxnreg_inc<224>();
    ptx::follow_earlier_grid(successor);
    consume_jobs<false>(params, warp);
  }
}

// Weights make way in L2 for tokens and an output of up to this size. For larger ones it is slower.
constexpr int64_t kKeptBytes = 24 << 20;

bool keeps_tokens(const GemmProblem& problem) {
  const int64_t rows = expected_groups(problem) * expected_rows(problem);
  const int64_t read = problem.gather.present() ? problem.gather.count : rows;
  const int64_t row_bytes = problem.out_cols() * element_bytes(problem.epilogue.out.dtype);
  return expected_rows(problem) <= kVariant.tokens && read <= kKeptBytes / problem.k &&
         rows <= (kKeptBytes - read * problem.k) / row_bytes;
}

Status encode_maps(Params& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  // It gains 1% with a few hundred tokens to a group, and loses 2% on weights that L2 drops first.
  const bool reads_ahead = !params.evict_weights;
  NG_TRY(encode_tensor_map(problem.w.codes, {groups, problem.n, problem.k}, kVariant.rows,
                           kStageRowBytes, params.w_map, {.reads_ahead = reads_ahead}));
  if (params.gathers) return {};
  for (int box = 0; box < kTokenBoxes; ++box) {
    NG_TRY(encode_tensor_map(problem.x.codes, {groups, problem.m, problem.k},
                             box_rows(box, params.m), kStageRowBytes, params.x_maps[box],
                             {.reads_ahead = reads_ahead}));
  }
  const Matrix& scales = problem.x.scales;
  const Matrix columns{scales.data, scales.dtype, scales.group_stride, scales.col_stride,
                       scales.row_stride};
  params.boxed_scales = suits_tma(columns, problem.m);
  if (params.boxed_scales) {
    NG_TRY(encode_tensor_map(columns, {groups, params.k_blocks, problem.m}, kSlotStages,
                             kScaleBoxTokens, params.x_scale_map));
  }
  if (problem.gating.present()) return {};
  return encode_tensor_map(problem.epilogue.out, {groups, problem.m, problem.n}, kOutputBoxRows,
                           kSlab, params.out_map);
}

}  // namespace

Status make_params(const GemmProblem& problem, int cluster_size, const Launch& launch,
                   Params& params) {
  const Options& options = launch.target.options;
  params.m = static_cast<int>(problem.m);
  params.n = static_cast<int>(problem.n);
  params.k_blocks = static_cast<int>(problem.x_scale_cols());
  params.cluster_size = cluster_size;
  params.sharers = cluster_size;
  params.pair = cluster_size > 1 ? tile_pair(problem) : TilePair{.step = kVariant.rows};
  params.gathers = problem.gather.present();
  params.early_weights =
      options.dependent_launch && options.constant_weights && problem.grouping.list.is_settled;
  params.clusters = static_cast<int>(std::min<int64_t>(
      2 * max_items(problem, cluster_size), resident_clusters(cluster_size, 1, launch.target)));
  params.item_cols = Divisor(ceil_div(params.n, kVariant.rows * cluster_size));
  params.band_tiles = static_cast<int>(band_tokens(params.k_blocks) / kVariant.tokens);
  params.run = run_length(params.k_blocks);
  params.evict_weights = keeps_tokens(problem);
  params.zeroes_rows = can_zero_rows(problem);
  params.problem = problem;
  NG_TRY(prepare_inputs(params.problem, kVariant.tokens, !params.zeroes_rows, launch));
  return encode_maps(params);
}

Status launch_gemm(const GemmProblem& problem, int cluster_size, const Launch& launch) {
  Params params{};
  NG_TRY(make_params(problem, cluster_size, launch, params));
  const cuda::Grid grid{int64_t{params.clusters} * params.cluster_size, kVariant.threads(),
                        kSharedBytes, params.cluster_size};
  return cuda::launch_kernel<ragged_kernel>(grid, launch, params);
}

}  // namespace ng::sm90::ragged
