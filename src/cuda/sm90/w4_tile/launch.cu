#include "cuda/common/token_tiles.hpp"
#include "cuda/sm90/w4_tile/params.cuh"
#include "cuda/sm90/w4_tile/plan.hpp"

namespace ng::sm90::w4 {
namespace {

Status encode_maps(const Design& design, LoopParams& params) {
  const GemmProblem& problem = params.problem;
  const int64_t groups = problem.grouping.groups;
  NG_TRY(encode_operand(problem.w, {groups, problem.n, problem.k}, design.shape.rows, false,
                        params.w));
  const int64_t k = design.packed() ? problem.x.codes.row_stride : problem.k;
  for (int box = 0; box < kTokenBoxes; ++box) {
    const int rows = params.x_box_rows[box];
    if (box_for(params.x_box_rows, rows) != box) continue;
    NG_TRY(encode_tensor_map(problem.x.codes, {groups, problem.m, k}, rows, kSpanK,
                             params.x_maps[box]));
  }
  if (!params.staged_output) return {};
  const Matrix& out = problem.epilogue.out;
  return params.swapped ? encode_tensor_map(out, {groups, problem.n, problem.m}, kSlab,
                                            design.box_cols(), params.out_map)
                        : encode_tensor_map(out, {groups, problem.m, problem.n},
                                            design.buffer_tokens(), kSlab, params.out_map);
}

}  // namespace

Status launch_gemm(const GemmProblem& given, size_t index, const Tuning& tuning, bool swapped,
                   const Launch& launch) {
  const GemmProblem problem = swapped ? with_roles_swapped(given) : given;
  const Design& design = kDesigns[index];
  const int tokens = design.shape.tokens;
  const Options& options = launch.target.options;

  LoopParams params{};
  params.problem = problem;
  params.swapped = swapped;
  params.schedule = schedule_of(problem, design, tuning, launch.target);
  params.layout = shared_layout(design, tuning);
  params.x_box_rows = box_heights<kTokenBoxes>(params.schedule.m, tokens, is_listed(problem));
  params.early_stages =
      options.dependent_launch && options.constant_weights && !swapped ? tuning.stages : 0;
  params.evict_weights = reads_weights_once(problem, tokens);
  params.staged_output = tuning.split == 1 && has_staged_output(given);
  params.paired_output = stores_vectors(given, 2);
  const int64_t layers = widened_layers(problem);
  if (design.packed()) {
    const int64_t pitch = round_up(problem.k, kStageK);
    params.problem.x.codes = {static_cast<char*>(launch.scratch) + widened_offset(problem, design),
                              NG_FLOAT16, layers > 1 ? problem.m * pitch : 0, pitch, 1};
  }
  NG_TRY(encode_maps(design, params));

  if (is_listed(problem)) {
    NG_TRY(portable::prepare_token_tiles(problem, tokens, launch.scratch, launch,
                                         params.schedule.list));
  }
  if (design.packed()) NG_TRY(widen_tokens(problem, layers, params.problem.x.codes.data, launch));
  return launch_loop(index, params, launch);
}

}  // namespace ng::sm90::w4
