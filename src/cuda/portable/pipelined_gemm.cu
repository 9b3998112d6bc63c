// The launches of the GEMM for aligned rows of every format, on SM80 and later, with the small
// kernels before and after its loops.
#include "core/divisor.hpp"
#include "core/grouping.hpp"
#include "core/nvfp4.hpp"
#include "cuda/common/decode/mxfp4.hpp"
#include "cuda/common/decode/nvfp4.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/portable/pipelined_params.cuh"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/ptx/grid.cuh"

namespace ng::portable {
namespace {

constexpr int kThreads = 128;
// A block widens a patch of x at a time, in which a thread has eight elements of each stage.
constexpr int kPatchStages = 4;
constexpr int kPatchRows = kThreads * 8 / kWideDepth;

// Eight elements, with the scale of NVFP4 ones as the second word.
template <bool kNvfp4>
__device__ __forceinline__ uint2 load_eight(const GemmProblem& problem, int64_t group, int row,
                                            int k) {
  if (k >= problem.k) return {};
  const uint8_t* const codes = problem.x.codes.at<uint8_t>(group, row, 0) + (kNvfp4 ? k / 2 : k);
  if constexpr (kNvfp4) {
    return {*reinterpret_cast<const uint32_t*>(codes),
            *scale_address(problem.x.scales, problem.x.scale_layout, group, row, k / kNvfp4Block)};
  } else {
    if (k + 8 <= problem.k) return *reinterpret_cast<const uint2*>(codes);
    uint64_t some = 0;
#pragma unroll 1
    for (int i = 0; k + i < problem.k; ++i) some |= uint64_t{codes[i]} << 8 * i;
    return {static_cast<uint32_t>(some), static_cast<uint32_t>(some >> 32)};
  }
}

// The patches, in the order of their numbers.
struct Patches {
  int64_t count;
  Divisor along_k;
  Divisor along_m;
};

template <bool kNvfp4>
__global__ void __launch_bounds__(kThreads)
    prepare(const __grid_constant__ GemmProblem problem, const Matrix wide, int64_t stage_stride,
            Patches patches, uint32_t* flags, int flag_count, bool releases_early,
            const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor.only_if(releases_early));
  for (int i = threadIdx.x; blockIdx.x == 0 && i < flag_count; i += kThreads) flags[i] = 0;
  const int m = static_cast<int>(problem.m);
  const int within = threadIdx.x * 8 % kWideDepth;
  for (int64_t item = blockIdx.x; item < patches.count; item += gridDim.x) {
    // No memory holds a copy with 2^31 patches.
    const int band = static_cast<int>(item) / patches.along_k;
    const int first = static_cast<int>(item) % patches.along_k * kPatchStages;
    const int group = band / patches.along_m;
    const int row = band % patches.along_m * kPatchRows + threadIdx.x * 8 / kWideDepth;
    const Grouping& grouping = problem.grouping;
    if (row >= (grouping.layout == GroupLayout::kMasked ? group_limit(grouping, m, group) : m)) {
      continue;
    }
    uint2 codes[kPatchStages];
#pragma unroll
    for (int i = 0; i < kPatchStages; ++i) {
      codes[i] = load_eight<kNvfp4>(problem, group, row, (first + i) * kWideDepth + within);
    }
#pragma unroll
    for (int i = 0; i < kPatchStages && (first + i) * kWideDepth < problem.k; ++i) {
      const auto [pairs] = kNvfp4 ? decode::Nvfp4<NG_FLOAT16>::run({codes[i].x, 0}, codes[i].y)
                                  : decode::E4m3::run({codes[i].x, codes[i].y, 0, 0});
      uint16_t* const target = wide.at<uint16_t>(group, row, within) + (first + i) * stage_stride;
      *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

// Adds the parts of a split in their order, and writes the output. Without the bound on blocks,
// ptxas keeps to 32 registers by waiting for each load before the next, which costs 0.5 µs on an
// H200.
__global__ void __launch_bounds__(kThreads, 1)
    add_parts(const __grid_constant__ GemmProblem problem, const float4* parts, int split,
              bool whole_quads, const ptx::Successor successor) {
  constexpr int kInFlight = 7;
  ptx::follow_earlier_grid(successor);
  const int64_t row_quads = part_pitch(problem) / 4;
  const int64_t quads = problem.m * row_quads;
  for (int64_t quad = int64_t{blockIdx.x} * kThreads + threadIdx.x; quad < quads;
       quad += int64_t{gridDim.x} * kThreads) {
    float4 sums = {};
    for (int first = 0; first < split; first += kInFlight) {
      float4 terms[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < split) terms[i] = parts[(first + i) * quads + quad];
      }
#pragma unroll
      for (const float4& term : terms) sums = sums + term;
    }
    QuadWriter(problem, whole_quads, 0, quad % row_quads * 4, problem.n)
        .write(quad / row_quads, sums);
  }
}

// It does either or both of these: writes E4M3 or NVFP4 activations to `wide` as FP16, if the
// variant wants them so, and lowers the flags.
Status launch_prepare(const GemmProblem& problem, const Matrix& wide, const Variant& variant,
                      std::span<uint32_t> flags, const Launch& launch) {
  const auto along_k = static_cast<int>(ceil_div(problem.k, kPatchStages * kWideDepth));
  const auto along_m = static_cast<int>(ceil_div(problem.m, kPatchRows));
  const int64_t matrices = widens_x_first(problem, variant) ? x_matrices(problem) : 0;
  const Patches patches{matrices * along_m * along_k, Divisor(along_k), Divisor(along_m)};
  const int64_t stage_stride = kWideDepth * (variant.x_in_stages() ? problem.m : 1);
  const cuda::Grid grid{cuda::blocks_for(patches.count, launch.target), kThreads};
  // Blocks of the stream loop that start beside these are spread unevenly over the SMs.
  const bool releases_early = !variant.streams();
  const auto flag_count = static_cast<int>(flags.size());
  if (problem.x.format == formats::kNvfp4) {
    return cuda::launch_kernel<prepare<true>>(grid, launch, problem, wide, stage_stride, patches,
                                              flags.data(), flag_count, releases_early);
  }
  return cuda::launch_kernel<prepare<false>>(grid, launch, problem, wide, stage_stride, patches,
                                             flags.data(), flag_count, releases_early);
}

ScaleSteps scale_steps(const Operand& operand) {
  if (operand.format.scales_elements()) {
    return {static_cast<uint32_t>(scale_offset(operand.scale_layout, 0, 0, 4)), 6};
  }
  if (!operand.format.scales_spans()) return {};
  const Matrix& scales = operand.scales;
  return {static_cast<uint32_t>(4 * scales.col_stride), scales.dtype == NG_FLOAT32 ? 7 : 9};
}

float deficit_of(const Format& format, const Variant& variant) {
  if (format == formats::kInt4) return 1;
  if (format == formats::kMxfp4) {
    return variant.bf16() ? decode::UnscaledMxfp4<NG_BFLOAT16>::kDeficit
                          : decode::UnscaledMxfp4<NG_FLOAT16>::kDeficit;
  }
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
      .x_steps = scale_steps(problem.x),
      .w_steps = scale_steps(problem.w),
      .split = Divisor(tuning.split),
      .part_depth = part_depth(problem, tuning),
      .stages = tuning.stages,
      .deficit = deficit_of(problem.x.format, variant) * deficit_of(problem.w.format, variant),
      .parts = tuning.split > 1 ? parts : nullptr,
      .whole_quads = takes_whole_quads(problem.epilogue),
      .shares = shares_of(problem, tuning, launch.target),
      .handed = parts,
      .flags = tuning.balanced ? flags.data() : nullptr,
      .groups = variant.blocks() ? decode::groups_of(problem.w, problem.k) : decode::Groups{}};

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
  const int64_t adders = ceil_div(problem.m * part_pitch(problem), 4 * kThreads);
  return cuda::launch_kernel<add_parts>({cuda::blocks_for(adders, launch.target), kThreads}, launch,
                                        problem, parts, tuning.split, params.whole_quads);
}

}  // namespace ng::portable
