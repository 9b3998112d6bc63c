// The launches of the GEMM for aligned rows of every format, on SM80 and later.
#include "cuda/portable/pipelined_gemm.hpp"

#include "core/nvfp4.hpp"
#include "cuda/common/decode/nvfp4.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/portable/pipelined_params.cuh"
#include "cuda/portable/quad_writer.cuh"

namespace ng::portable {
namespace {

ScaleSteps scale_steps(const GemmProblem& problem, const Matrix& scales) {
  if (problem.w.format.scales_elements()) {
    return {static_cast<uint32_t>(scale_offset(problem.w.scale_layout, 0, 0, 4)), 6};
  }
  if (!problem.w.format.scales_spans()) return {};
  return {static_cast<uint32_t>(4 * scales.col_stride), scales.dtype == NG_FLOAT32 ? 7 : 9};
}

float deficit_of(const Format& format, const Variant& variant) {
  switch (format.bits()) {
    case 4:
      return variant.bf16() ? decode::Nvfp4<NG_BFLOAT16>::kDeficit
                            : decode::Nvfp4<NG_FLOAT16>::kDeficit;
    case 8:
      return decode::E4m3::kDeficit;
    default:
      return 1;
  }
}

}  // namespace

Status launch_pipelined_gemm(const GemmProblem& given, const Tuning& tuning, const Launch& launch) {
  const Variant variant = variant_at(tuning.variant);
  const GemmProblem problem = oriented(given, variant);
  const ScratchLayout layout = scratch_layout(problem, tuning, launch.target);
  char* const scratch = static_cast<char*>(launch.scratch);
  auto* const parts = reinterpret_cast<float4*>(scratch + layout.parts);
  const std::span flags(reinterpret_cast<uint32_t*>(scratch + layout.flags),
                        (layout.parts - layout.flags) / sizeof(uint32_t));
  LoopParams params{
      .problem = problem,
      .list = {},
      .any_scales = has_any_scales(given),
      .x_steps = scale_steps(problem, problem.x.scales),
      .w_steps = scale_steps(problem, problem.w.scales),
      .split = Divisor(tuning.split),
      .part_depth = part_depth(problem, tuning),
      .stages = tuning.stages,
      .deficit = deficit_of(problem.x.format, variant) * deficit_of(problem.w.format, variant),
      .parts = tuning.split > 1 ? parts : nullptr,
      .whole_quads = takes_whole_quads(problem.epilogue),
      .shares = shares_of(problem, tuning, launch.target),
      .handed = parts,
      .flags = tuning.balanced ? flags.data() : nullptr};

  NG_TRY(prepare_token_tiles(problem, variant.tokens, scratch, launch, params.list));
  if (widens_x_first(problem, variant)) {
    const int64_t pitch = wide_x_pitch(problem);
    params.problem.x.codes = {scratch + layout.wide_x, NG_FLOAT16,
                              x_matrices(problem) > 1 ? problem.m * pitch : 0, pitch, 1};
    if (variant.x_in_stages()) params.problem.x.codes.row_stride = variant.depth();
  }
  if (widens_x_first(problem, variant) || tuning.balanced) {
    NG_TRY(
        launch_prepare(problem, params.problem.x.codes, variant, flags, launch.before_another()));
  }
  const int64_t resident = launch.target.sms() * resident_blocks(tuning, *launch.target.device);
  const int64_t jobs =
      tuning.split * blocks_wanted(problem, variant.tokens, variant.rows, resident);
  int64_t blocks = variant.streams() ? jobs : std::min(jobs, resident);
  if (tuning.balanced) blocks = balanced_blocks(tuning, launch.target);
  const cuda::Grid grid{cuda::blocks_for(blocks, launch.target), 32 * block_warps(tuning),
                        variant.shared_bytes(tuning.stages, tuning.ways)};
  const auto launch_loop = variant.streams() ? launch_stream_loop : launch_tile_loop;
  if (tuning.split == 1) return launch_loop(tuning.variant, grid, params, launch);
  NG_TRY(launch_loop(tuning.variant, grid, params, launch.before_another()));
  return launch_add_parts(problem, reinterpret_cast<float*>(params.parts), tuning.split, launch);
}

}  // namespace ng::portable
