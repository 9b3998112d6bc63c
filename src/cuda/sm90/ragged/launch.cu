#include "cuda/sm90/common/launch_gemm.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/occupancy.hpp"
#include "cuda/sm90/common/schedule.hpp"
#include "cuda/sm90/common/scratch.hpp"
#include "cuda/sm90/common/tensor_map.cuh"
#include "cuda/sm90/ragged/params.cuh"
#include "cuda/sm90/ragged/plan.hpp"

namespace ng::sm90::ragged {
namespace {

// Weights make way in L2 for tokens and an output of up to this size. For larger ones it is slower.
constexpr int64_t kKeptBytes = 16 << 20;

Status encode_maps(Params& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  // It gains 1% with a few hundred tokens to a group, and loses 2% on weights that L2 drops first.
  const bool reads_ahead = !params.evict_weights;
  NG_TRY(encode_tensor_map(problem.w.codes, {groups, problem.n, problem.k}, kVariant.rows,
                           kStageRowBytes, params.w_map, reads_ahead));
  for (int box = 0; box < kTokenBoxes; ++box) {
    NG_TRY(encode_tensor_map(problem.x.codes, {groups, problem.m, problem.k},
                             box_rows(box, params.m), kStageRowBytes, params.x_maps[box],
                             reads_ahead));
  }
  const Matrix& scales = problem.x.scales;
  const Matrix columns{scales.data, scales.dtype, scales.group_stride, scales.col_stride,
                       scales.row_stride};
  params.boxed_scales = suits_tma(columns, problem.m);
  if (params.boxed_scales) {
    NG_TRY(encode_tensor_map(columns, {groups, params.k_blocks, problem.m}, kSlotStages,
                             kScaleBoxTokens, params.x_scale_map));
  }
  return encode_tensor_map(problem.epilogue.out, {groups, problem.m, problem.n}, kOutputBoxRows,
                           kSlab, params.out_map);
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, int cluster_size, const Launch& launch) {
  Params params{};
  params.m = static_cast<int>(problem.m);
  params.n = static_cast<int>(problem.n);
  params.k_blocks = static_cast<int>(problem.x_scale_cols());
  params.cluster_size = cluster_size;
  params.clusters = static_cast<int>(std::min<int64_t>(
      2 * max_items(problem, cluster_size), resident_clusters(cluster_size, 1, launch.target)));
  params.item_cols = Divisor(ceil_div(params.n, kVariant.rows * cluster_size));
  params.band_tiles = static_cast<int>(band_tokens(params.k_blocks) / kVariant.tokens);
  params.evict_weights =
      expected_rows(problem) <= kVariant.tokens &&
      expected_groups(problem) * expected_rows(problem) <= kKeptBytes / (problem.k + 2 * problem.n);
  params.zeroes_rows = can_zero_rows(problem);
  params.problem = problem;
  NG_TRY(prepare_inputs(params.problem, kVariant.tokens, !params.zeroes_rows, launch));
  NG_TRY(encode_maps(params));
  return launch_loop(params, launch);
}

}  // namespace ng::sm90::ragged
