#include "cuda/sm90/common/plan.hpp"

#include "core/block_scales.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/params.cuh"
#include "cuda/sm90/common/tensor_map.cuh"

namespace ng::sm90 {
namespace {

constexpr int kUnpackThreads = 256;

__global__ void __launch_bounds__(kUnpackThreads)
    unpack_scales_kernel(Matrix packed, Extents extents, float* scales,
                         const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  const int64_t count = extents.groups * extents.cols * extents.rows;
  for (int64_t i = int64_t{blockIdx.x} * kUnpackThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kUnpackThreads) {
    const int64_t column = i / extents.rows;
    scales[i] =
        load_span_scale(packed, column / extents.cols, i % extents.rows, column % extents.cols);
  }
}

// Replaces packed scales by an FP32 copy in the scratch.
Status unpack_scales(Matrix& scales, const Extents& extents, size_t offset, const Launch& launch) {
  if (!is_packed(scales)) return {};
  auto* copy = reinterpret_cast<float*>(static_cast<char*>(launch.scratch) + offset);
  const int64_t per_group = extents.rows * extents.cols;
  const cuda::Grid grid{
      cuda::blocks_for(ceil_div(extents.groups * per_group, kUnpackThreads), launch.target),
      kUnpackThreads};
  NG_TRY(cuda::launch_kernel<unpack_scales_kernel>(grid, launch.before_another(), scales, extents,
                                                   copy));
  scales = {copy, NG_FLOAT32, extents.groups > 1 ? per_group : 0, 1, extents.rows};
  return {};
}

Status encode_maps(const Variant& variant, Params& params) {
  const GemmProblem& problem = params.problem;
  const Tuning& tuning = params.schedule.tuning;
  const int stage_cols = kStageRowBytes / element_bytes(problem.w.codes.dtype);
  const int64_t groups = problem.grouping.groups;
  NG_TRY(encode_tensor_map(problem.w.codes, {groups, problem.n, problem.k},
                           tuning.rows / tuning.cluster_m, stage_cols, params.w_map));
  NG_TRY(params.encode_x_maps(problem.k, stage_cols));
  if (!params.stores_by_tma) return {};
  return encode_tensor_map(problem.epilogue.out, {groups, problem.m, problem.n}, kSlab,
                           variant.box_cols(), params.out_map);
}

}  // namespace

Status prepare_inputs(GemmProblem& problem, int tile_tokens, bool zeroes_rows,
                      const Launch& launch) {
  const ScratchLayout scratch = scratch_layout(problem, tile_tokens);
  const auto [x_cols, w_cols] = scale_cols(problem);
  NG_TRY(unpack_scales(problem.x.scales, {layers_of(problem.x.scales, problem), problem.m, x_cols},
                       scratch.x_scale, launch));
  NG_TRY(unpack_scales(problem.w.scales,
                       {layers_of(problem.w.scales, problem), problem.w_scale_rows(), w_cols},
                       scratch.w_scale, launch));
  TokenTileList list;
  NG_TRY(portable::prepare_token_tiles(problem, tile_tokens, launch.scratch, launch, list,
                                       zeroes_rows));
  problem.grouping.list = list;
  return {};
}

Status launch_gemm(const GemmProblem& problem, size_t index, const Tuning& tuning,
                   const Launch& launch) {
  const Variant& variant = kVariants[index];
  const Options& options = launch.target.options;

  Params params{};
  params.problem = as_loaded(problem, variant.recipe());
  params.schedule =
      make_schedule(problem, variant, tuning, cluster_capacity(variant, tuning, launch.target));
  params.layout = shared_layout(variant, tuning);
  params.x_box_rows = token_box_heights(problem, params.schedule);
  params.early_stages = options.dependent_launch && options.constant_weights ? tuning.stages : 0;
  params.early_list = params.early_stages > 0 && problem.grouping.list.is_settled;
  params.w_layers = problem.w.codes.group_stride != 0;
  params.x_layers = problem.x.codes.group_stride != 0;
  params.evict_weights = evicts_weights(problem, variant.tokens * tuning.cluster_m);
  params.staged_output = has_staged_output(problem);
  params.plain_output = has_plain_output(problem);
  params.stores_by_tma =
      params.staged_output && !variant.streams() &&
      tiling_of(problem, variant, tuning).items() > params.schedule.clusters.value();
  params.zeroes_rows = params.stores_by_tma && can_zero_rows(problem);
  params.paired_output = stores_vectors(problem, 2);
  NG_TRY(encode_maps(variant, params));
  NG_TRY(prepare_inputs(params.problem, variant.tokens, !params.zeroes_rows, launch));
  params.schedule.list = params.problem.grouping.list;
  return (variant.streams() ? launch_stream : launch_tile)(index, params, launch);
}

}  // namespace ng::sm90
