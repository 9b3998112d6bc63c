#include "core/divisor.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/token_tiles.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/limits.hpp"
#include "cuda/sm90/nvfp4_params.cuh"
#include "cuda/sm90/nvfp4_plan.hpp"
#include "cuda/sm90/nvfp4_widen.hpp"
#include "cuda/sm90/tensor_map.cuh"

namespace ng::sm90::nvfp4 {
namespace {

constexpr int kWidenWarps = 8;
constexpr int kRunsEach = 4;  // That a warp has in flight. A run is a word for each lane.
constexpr int kRunK = 32 * 8;

// A warp's item is `kRunsEach` runs of one row.
struct WidenItems {
  Divisor per_row;
  Divisor rows;
  int count;
};

__global__ void __launch_bounds__(32 * kWidenWarps)
    widen_tokens_kernel(Matrix codes, Matrix scales, ScaleLayout layout, int k, WidenItems items,
                        uint16_t* wide) {
  ptx::follow_earlier_grid();
  for (int64_t item = int64_t{blockIdx.x} * kWidenWarps + threadIdx.x / 32; item < items.count;
       item += int64_t{gridDim.x} * kWidenWarps) {
    const int line = static_cast<int>(item) / items.per_row;
    const int first =
        static_cast<int>(item) % items.per_row * kRunsEach * kRunK + threadIdx.x % 32 * 8;
    const int group = line / items.rows;
    const int row = line % items.rows;
    const auto* words = reinterpret_cast<const uint32_t*>(codes.at<uint8_t>(group, row, first / 2));
    const uint8_t* scale = scale_address(scales, layout, group, row, first / kNvfp4Block);
    const int scale_step = kRunK / kNvfp4Block * scale_tile_rows(layout);

    uint32_t held[kRunsEach][2] = {};
#pragma unroll
    for (int i = 0; i < kRunsEach; ++i) {
      if (first + i * kRunK >= k) continue;
      held[i][0] = words[32 * i];
      held[i][1] = scale[i * scale_step];
    }
#pragma unroll
    for (int i = 0; i < kRunsEach; ++i) {
      if (first + i * kRunK >= k) continue;
      const uint32_t raised = widen_scales<NG_BFLOAT16>(held[i][1] & 0x7F);
      const auto pair = [&](int index) {
        return apply_scale<NG_BFLOAT16>(portable::widen_e2m1<true>(held[i][0], index), raised, 0);
      };
      *reinterpret_cast<uint4*>(wide + int64_t{line} * k + first + i * kRunK) = {pair(0), pair(1),
                                                                                 pair(2), pair(3)};
    }
  }
}

// Writes NVFP4 tokens to `wide`, which is contiguous BF16.
Status widen_tokens(const GemmProblem& problem, const Matrix& wide, const Launch& launch) {
  const auto per_row = static_cast<int>(ceil_div(problem.k, kRunsEach * kRunK));
  const WidenItems items{Divisor(per_row), Divisor(static_cast<int>(problem.m)),
                         static_cast<int>(problem.grouping.groups * problem.m * per_row)};
  const cuda::Grid grid{cuda::blocks_for(ceil_div(items.count, kWidenWarps), launch.target),
                        32 * kWidenWarps};
  return cuda::launch_kernel<widen_tokens_kernel>(
      grid, launch, problem.x, problem.x_scale, problem.x_scale_layout, static_cast<int>(problem.k),
      items, static_cast<uint16_t*>(wide.data));
}

Status encode_maps(const Design& design, LoopParams& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  NG_TRY(encode_tensor_map(problem.w, {groups, problem.n, problem.k / 2}, design.shape.rows,
                           kStageRowBytes, params.w_map));
  if (design.permutes()) return {};
  NG_TRY(encode_tensor_map(problem.x, {groups, problem.m, problem.k}, params.x_box_rows, kSpanK,
                           params.x_map));
  if (!params.staged_output) return {};
  return encode_tensor_map(problem.epilogue.out, {groups, problem.m, problem.n},
                           design.shape.tokens, kSlab, params.out_map);
}

bool has_scale_vectors(const GemmProblem& problem) {
  const Matrix& scales = problem.w_scale;
  return is_aligned(scales.data, 16) && scales.group_stride % 16 == 0 &&
         scales.row_stride * scale_tile_rows(problem.w_scale_layout) % 16 == 0;
}

}  // namespace

Status launch_gemm(const GemmProblem& problem, size_t index, const Tuning& tuning,
                   const Launch& launch) {
  const Design& design = kDesigns[index];
  const int tokens = design.shape.tokens;
  const Options& options = launch.target.options;

  LoopParams params{};
  params.problem = problem;
  params.problem.epilogue.alpha = 1;
  params.problem.epilogue.device_alpha = {};
  params.epilogue = problem.epilogue;
  params.deficit =
      deficit(design.operand()) * (problem.x.dtype == NG_UINT8 ? deficit(design.operand()) : 1);
  params.scale_vectors = has_scale_vectors(problem);
  params.schedule = schedule_of(problem, design, tuning, launch.target);
  params.layout = shared_layout(design, tuning);
  params.x_box_rows = static_cast<int>(std::min<int64_t>(tokens, problem.m));
  params.early_stages = options.dependent_launch && options.constant_weights ? tuning.stages : 0;
  params.evict_weights =
      problem.m <= tokens && layers_of(problem.w, problem) == problem.grouping.groups;
  params.staged_output = design.can_stage_output() && tuning.split == 1 &&
                         problem.epilogue.out.dtype != NG_FLOAT32 && stores_vectors(problem, 8);
  params.paired_output = stores_vectors(problem, 2);
  if (widens_first(problem, design)) {
    params.problem.x = {static_cast<char*>(launch.scratch) + tile_list_bytes(problem, tokens),
                        NG_BFLOAT16, problem.grouping.groups > 1 ? problem.m * problem.k : 0,
                        problem.k, 1};
  }
  NG_TRY(encode_maps(design, params));

  NG_TRY(
      portable::prepare_token_tiles(problem, tokens, launch.scratch, launch, params.schedule.list));
  if (widens_first(problem, design)) NG_TRY(widen_tokens(problem, params.problem.x, launch));
  return launch_loop(index, params, launch);
}

}  // namespace ng::sm90::nvfp4
