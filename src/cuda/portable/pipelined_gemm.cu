// The GEMM for aligned rows of every format, on SM80 and later.
//
// The weights are the mma's operand of 16 rows and the tokens its operand of 8, so few tokens waste
// little. A block walks its part of K through a ring of stages that all threads fill by cp.async.
// One barrier for each stage both publishes it and frees the one before it for the next copies.
//
// A warp takes a slab at a time: it widens its weights in registers, multiplies them by each eight
// tokens, and adds the products, times their scales, to its FP32 sums. The finished sums pass
// through shared memory, where those of warps that took turns along K are added in order.
#include "cuda/portable/pipelined_gemm.hpp"

#include <array>
#include <utility>

#include "core/divisor.hpp"
#include "core/nvfp4.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/pipelined_loader.cuh"
#include "cuda/portable/quad_writer.cuh"
#include "cuda/portable/tile_order.hpp"
#include "cuda/portable/token_tiles.hpp"
#include "cuda/portable/widen.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/ldmatrix.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {
namespace {

// The block scale of an FP8 product that has none.
__device__ const float kUnitScale = 1;

struct Params {
  GemmProblem problem;  // Its x is the widened copy, if there is one.
  TokenTileList list;
  bool any_scales;  // FP8: they are not just FP32, with one for all of a warp's weights.
  ScaleSteps x_steps;
  ScaleSteps w_steps;
  Divisor split;
  int part_depth;
  int stages;
  float deficit;  // Of the two widened operands together.
  float4* parts;  // Null without a split.
  bool whole_quads;
};

template <int kPending = 0>
__device__ __forceinline__ void wait_for_all_but(int pending) {
  if constexpr (kPending < kMaxStages - 2) {
    if (pending > kPending) return wait_for_all_but<kPending + 1>(pending);
  }
  ptx::cp_async_wait<kPending>();
}

template <class T>
__device__ __forceinline__ T read(const char* shared) {
  return *reinterpret_cast<const T*>(shared);
}

// What a block works on. It waits in shared memory while the main loop needs the registers.
struct Job {
  OutputTile tile;
  int part;
};
static_assert(sizeof(Job) <= kHeaderBytes);

template <int kIndex>
class Block {
 public:
  __device__ __forceinline__ Block(const Params& params, char* shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  __device__ __forceinline__ void multiply(const Job& job) {
    constexpr Variant v = kVariant;
    const int begin = job.part * params_.part_depth;
    const int end = begin + min(static_cast<int>(problem_.k) - begin, params_.part_depth);
    const int ahead = (params_.stages - 1) * v.depth();
    const WarpPlace warp = warp_place();
    const int warp_end = warp.row < job.tile.cols ? end : 0;
    Loaders loaders = make_loaders(job.tile, begin);

    // Each turn fills one stage and multiplies the next. The first turns only fill.
    const char* stage = shared_;
    int before_wrap = params_.stages;
#pragma unroll 1
    for (int k = begin - ahead; k < end; k += v.depth()) {
      if (k >= begin) {
        wait_for_all_but(params_.stages - 2);
        __syncthreads();
      }
      if (k + ahead < end) copy_stage(loaders, stage, k + ahead, end);
      ptx::cp_async_commit();
      stage += v.stage_bytes();
      if (--before_wrap == 0) {
        before_wrap = params_.stages;
        stage -= params_.stages * v.stage_bytes();
      }
      if (k < begin) continue;

#pragma unroll 1
      for (int turn = 0; turn < v.warp_slabs(); ++turn) {
        const int index = warp.way * v.warp_slabs() + turn;
        const Slab slab{stage, index, k + index * kSlab, job.tile.rows};
        if (slab.k >= warp_end) break;
        if (v.fp8() && params_.any_scales) {
          multiply_slab<v.fp8()>(slab, warp);
        } else {
          multiply_slab<false>(slab, warp);
        }
      }
    }
    __syncthreads();
  }

  // A thread takes the same four columns of every few tokens.
  __device__ __forceinline__ void store(const Job job) const {
    constexpr Variant v = kVariant;
    constexpr int kRowQuads = v.rows / 4;
    auto* const staged = reinterpret_cast<float(*)[v.sum_tokens()][v.sum_pitch()]>(shared_);
    const OutputTile& tile = job.tile;
    const WarpPlace warp = warp_place();
    const int col = threadIdx.x % kRowQuads * 4;
    const QuadWriter writer(problem_, params_.whole_quads, tile.group, tile.col + col);

#pragma unroll 1
    for (int first = 0; first < tile.rows; first += v.sum_tokens()) {
#pragma unroll
      for (int j = 0; j < kTokenFragments; ++j) {
        if (8 * j / v.sum_tokens() * v.sum_tokens() != first) continue;
#pragma unroll
        for (int sum = 0; sum < 4 * kRowFragments; ++sum) {
          staged[warp.way][8 * j % v.sum_tokens() + sum_token(lane(), sum % 4)]
                [warp.row + sum / 4 * 16 + sum_row(lane(), sum % 4)] = sums_[sum / 4][j][sum % 4];
        }
      }
      __syncthreads();
      const int tokens = col < tile.cols ? min(tile.rows - first, v.sum_tokens()) : 0;
#pragma unroll 1
      for (int token = threadIdx.x / kRowQuads; token < tokens; token += v.threads() / kRowQuads) {
        float4 quad = reinterpret_cast<const float4&>(staged[0][token][col]);
#pragma unroll
        for (int way = 1; way < v.ways(); ++way) {
          quad = quad + reinterpret_cast<const float4&>(staged[way][token][col]);
        }
        if constexpr (v.widens()) {
          const float deficit = params_.deficit;
          quad = {quad.x * deficit, quad.y * deficit, quad.z * deficit, quad.w * deficit};
        }
        const int64_t row = tile.row + first + token;
        if (params_.parts == nullptr) {
          writer.write(row, quad);
        } else {
          const int64_t start = (job.part * problem_.m + row) * part_pitch(problem_);
          params_.parts[(start + tile.col + col) >> 2] = quad;
        }
      }
      __syncthreads();
      if constexpr (v.tokens == v.sum_tokens()) break;
    }
  }

 private:
  static constexpr Variant kVariant = variant_at(kIndex);
  static constexpr int kRowFragments = kWarpRows / 16;
  static constexpr int kTokenFragments = kVariant.tokens / 8;
  static constexpr int kSteps = kVariant.recipe == Recipe::kE4m3 ? 2 : 4;

  using WScales =
      ScaleLoader<kVariant.rows, kVariant.slabs(), kVariant.threads(), kVariant.nvfp4()>;
  using XScales = ScaleLoader<kVariant.tokens, kVariant.slabs(), kVariant.threads(), false>;

  struct Loaders {
    OperandLoader<kVariant.w_bits(), kVariant.rows, kVariant.slabs(), kVariant.threads()> w;
    OperandLoader<kVariant.x_bits(), kVariant.tokens, kVariant.slabs(), kVariant.threads()> x;
    WScales w_scales;
    XScales x_scales;
  };

  struct Slab {
    const char* stage;
    int index;
    int k;
    int tokens;  // That the tile has.
  };

  __device__ static int lane() { return threadIdx.x % 32; }

  // The shuffle tells the compiler that this is the same in every lane.
  __device__ static WarpPlace warp_place() {
    constexpr Variant v = kVariant;
    return v.place_of(__shfl_sync(~0U, threadIdx.x / 32, 0) & (v.warps - 1));
  }

  __device__ __forceinline__ const float* block_scales(const Matrix& scales, int64_t group,
                                                       int64_t row) const {
    return problem_.scaling == Scaling::kBlock ? scales.at<float>(group, row, 0) : &kUnitScale;
  }

  __device__ __forceinline__ Loaders make_loaders(const OutputTile& tile, int k) const {
    constexpr Variant v = kVariant;
    const int64_t w_row = tile.col + WScales::row();
    const void* w_words = nullptr;
    const void* x_words = nullptr;
    if (v.nvfp4() && w_row < problem_.n) {
      w_words = scale_address(problem_.w_scale, problem_.w_scale_layout, tile.group, w_row, 0);
    }
    if (v.fp8() && w_row < problem_.n && (params_.any_scales || WScales::row() % kWarpRows == 0)) {
      w_words = block_scales(problem_.w_scale, tile.group, problem_.w_scale_row(w_row));
    }
    if (v.fp8() && XScales::row() < tile.rows) {
      x_words = block_scales(problem_.x_scale, tile.group, tile.row + XScales::row());
    }
    return {{problem_.w, tile.group, tile.col, tile.cols, k},
            {problem_.x, tile.group, tile.row, tile.rows, k},
            WScales(w_words),
            XScales(x_words)};
  }

  __device__ __forceinline__ void copy_stage(Loaders& loaders, const char* target, int k,
                                             int end) const {
    constexpr Variant v = kVariant;
    const auto stage = static_cast<uint32_t>(__cvta_generic_to_shared(target));
    if (end - k >= v.depth()) {
      loaders.w.copy(stage);
      loaders.x.copy(stage + v.x_start());
    } else {
      loaders.w.copy_last(stage, end - k);
      loaders.x.copy_last(stage + v.x_start(), end - k);
    }
    loaders.w_scales.copy(stage + v.w_scale_start(), params_.w_steps, k, end - k);
    loaders.x_scales.copy(stage + v.x_scale_start(), params_.x_steps, k, end - k);
  }

  // The A operands of rows [row, row + 16) of the tile.
  __device__ static __forceinline__ void load_weights(const char* stage, int slab, int row,
                                                      uint32_t (&a)[kSteps][4]) {
    constexpr Variant v = kVariant;
    constexpr OperandLayout w = v.w();
    const char* const first = stage + row * w.row_bytes();
    if constexpr (v.widens()) {
      const Place at = run_source(lane(), w.bits);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const char* codes = first + 8 * half * w.row_bytes() + w.offset(slab, at);
        const char* scales = stage + v.w_scale_start() + 4 * (slab * v.rows + row + 8 * half);
        const Run run = v.nvfp4() ? widen_nvfp4_run<v.bf16()>(read<uint2>(codes),
                                                              read<uint8_t>(scales + lane()))
                                  : widen_e4m3_run(read<uint4>(codes));
#pragma unroll
        for (int i = 0; i < 8; ++i) a[i / 2][i % 2 * 2 + half] = run.pairs[i];
      }
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::ldmatrix_x4(a[step], first + w.offset(slab, a_fragment_source(lane(), step)));
      }
    }
  }

  // The B operands of tokens [token, token + 8) of the tile, two registers to a step.
  __device__ static __forceinline__ Run load_tokens(const char* stage, int slab, int token) {
    constexpr Variant v = kVariant;
    constexpr OperandLayout x = v.x();
    const char* const first = stage + v.x_start() + token * x.row_bytes();
    const Place at = run_source(lane(), x.bits);
    if constexpr (v.widens() && x.bits == 8) {
      return widen_e4m3_run(read<uint4>(first + x.offset(slab, at)));
    } else {
      Run run = {};
#pragma unroll
      for (int half = 0; half < kSteps / 2; ++half) {
        auto& words = reinterpret_cast<uint32_t(&)[4]>(run.pairs[4 * half]);
        if constexpr (v.widens()) {
          const auto chunk = read<uint4>(first + x.offset(slab, {at.row, at.byte + 16 * half}));
          words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
        } else {
          ptx::ldmatrix_x4(words, first + x.offset(slab, b_fragment_source(lane(), half)));
        }
      }
      return run;
    }
  }

  // A block scale from the word that the loader left, which may hold four UE8M0 bytes.
  template <bool kAnyScales>
  __device__ static float scale_of(uint32_t bits, const Matrix& scales, int k) {
    if (!kAnyScales) return bits_to_float(bits);
    const float unpacked = ue8m0_to_float(static_cast<uint8_t>(bits >> (k / kScaleBlock % 4 * 8)));
    return bits_to_float(detail::choose(scales.dtype == NG_FLOAT32, bits, float_to_bits(unpacked)));
  }

  template <bool kAnyScales>
  __device__ __forceinline__ void multiply_slab(const Slab& where, const WarpPlace& warp) {
    constexpr Variant v = kVariant;
    const auto [stage, slab, k, tokens] = where;
    const char* const w_words = stage + v.w_scale_start() + 4 * (slab * v.rows + warp.row);
    const char* const x_words = stage + v.x_scale_start() + 4 * slab * v.tokens;
    uint32_t a[kRowFragments][kSteps][4];
    float w_scales[kRowFragments][2] = {};
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
      load_weights(stage, slab, warp.row + 16 * i, a[i]);
#pragma unroll
      for (int half = 0; v.fp8() && half < 2; ++half) {
        const int row = kAnyScales ? 16 * i + sum_row(lane(), 2 * half) : 0;
        w_scales[i][half] = !kAnyScales && i + half > 0
                                ? w_scales[0][0]
                                : scale_of<kAnyScales>(read<uint32_t>(w_words + 4 * row),
                                                       problem_.w_scale, k + problem_.k_offset);
      }
    }

#pragma unroll
    for (int j = 0; j < kTokenFragments; ++j) {
      if (j > 0 && 8 * j % v.token_group == 0 && tokens <= 8 * j) break;
      const auto [b] = load_tokens(stage, slab, 8 * j);
      float products[kRowFragments][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < kRowFragments; ++i) {
          if constexpr (v.recipe == Recipe::kE4m3) {
            ptx::mma_m16n8k32_e4m3(products[i], a[i][step], b[2 * step], b[2 * step + 1]);
          } else {
            ptx::mma_m16n8k16<v.bf16()>(products[i], a[i][step], b[2 * step], b[2 * step + 1]);
          }
        }
      }
      float x_scales[2] = {};
      if constexpr (v.fp8()) {
        const auto words = read<uint2>(x_words + 4 * (8 * j + sum_token(lane(), 0)));
        x_scales[0] = scale_of<kAnyScales>(words.x, problem_.x_scale, k);
        x_scales[1] = scale_of<kAnyScales>(words.y, problem_.x_scale, k);
      }
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const float scale = v.fp8() ? x_scales[index % 2] * w_scales[i][index / 2] : 1;
          sums_[i][j][index] = fmaf(scale, products[i][index], sums_[i][j][index]);
        }
      }
    }
  }

  const Params& params_;
  const GemmProblem& problem_;
  char* const shared_;
  float sums_[kRowFragments][kTokenFragments][4] = {};
};

template <int kIndex>
__global__ void __launch_bounds__(variant_at(kIndex).threads(), variant_at(kIndex).blocks_per_sm)
    pipelined_gemm(const __grid_constant__ Params params) {
  constexpr Variant v = variant_at(kIndex);
  extern __shared__ __align__(128) char shared[];
  ptx::follow_earlier_grid();
#if __CUDA_ARCH__ < 890
  // The planner offers the FP8 instruction only where the build has it.
  if constexpr (v.recipe == Recipe::kE4m3) __trap();
#endif
  const int split = params.split.value();
  for (int64_t item = blockIdx.x;; item += gridDim.x) {
    const TileOrder<v.tokens, v.rows> tiles(params.problem, params.list);
    if (item >= tiles.count() * split) return;
    // Only products with few tiles are split.
    const int64_t tile = split == 1 ? item : static_cast<int>(item) / params.split;
    const Job job{tiles[tile], static_cast<int>(item - tile * split)};
    Job& waiting = *reinterpret_cast<Job*>(shared);
    if (threadIdx.x == 0) waiting = job;
    Block<kIndex> block(params, shared + kHeaderBytes);
    block.multiply(job);
    block.store(waiting);
  }
}

ScaleSteps scale_steps(const GemmProblem& problem, const Matrix& scales, int k_offset) {
  if (problem.scaling == Scaling::kNvfp4) {
    return {static_cast<int>(scale_offset(problem.w_scale_layout, 0, 0, 4)), 6};
  }
  if (problem.scaling != Scaling::kBlock) return {};
  return {static_cast<int>(4 * scales.col_stride), scales.dtype == NG_FLOAT32 ? 7 : 9, k_offset};
}

bool has_any_scales(const GemmProblem& problem) {
  return problem.scaling == Scaling::kBlock &&
         (problem.w_scale_per_row || problem.x_scale.dtype != NG_FLOAT32 ||
          problem.w_scale.dtype != NG_FLOAT32);
}

float deficit_of(const Matrix& operand, const Variant& variant) {
  switch (element_bits(operand)) {
    case 4:
      return variant.bf16() ? kNvfp4Bf16Deficit : kNvfp4F16Deficit;
    case 8:
      return kE4m3Deficit;
    default:
      return 1;
  }
}

template <int... kIndices>
constexpr auto launchers(std::integer_sequence<int, kIndices...> /*indices*/) {
  return std::array{&cuda::launch_kernel<pipelined_gemm<kIndices>, Params>...};
}

}  // namespace

Status launch_pipelined_gemm(const GemmProblem& problem, const Tuning& tuning,
                             const Launch& launch) {
  static constexpr auto kLaunchers = launchers(std::make_integer_sequence<int, kVariantCount>{});
  const Variant variant = variant_at(tuning.variant);
  const ScratchLayout layout = scratch_layout(problem, tuning);
  char* const scratch = static_cast<char*>(launch.scratch);
  Params params{
      .problem = problem,
      .list = {},
      .any_scales = has_any_scales(problem),
      .x_steps = scale_steps(problem, problem.x_scale, 0),
      .w_steps = scale_steps(problem, problem.w_scale, problem.k_offset),
      .split = Divisor(tuning.split),
      .part_depth = part_depth(problem, tuning),
      .stages = tuning.stages,
      .deficit = deficit_of(problem.x, variant) * deficit_of(problem.w, variant),
      .parts = tuning.split > 1 ? reinterpret_cast<float4*>(scratch + layout.parts) : nullptr,
      .whole_quads = takes_whole_quads(problem.epilogue)};

  NG_TRY(prepare_token_tiles(problem, variant.tokens, scratch, launch, params.list));
  if (widens_x_first(problem, variant)) {
    const int64_t pitch = wide_x_pitch(problem);
    params.problem.x = {scratch + layout.wide_x, NG_FLOAT16,
                        x_matrices(problem) > 1 ? problem.m * pitch : 0, pitch, 1};
    NG_TRY(launch_widen_x(problem, params.problem.x, launch));
  }
  const int64_t resident = launch.target.sms() * resident_blocks(tuning, *launch.target.device);
  const int64_t blocks =
      tuning.split * blocks_wanted(problem, variant.tokens, variant.rows, resident);
  NG_TRY(kLaunchers[tuning.variant]({cuda::blocks_for(blocks, launch.target), variant.threads(),
                                     variant.shared_bytes(tuning.stages)},
                                    launch, params));
  if (tuning.split == 1) return {};
  return launch_add_parts(problem, reinterpret_cast<float*>(params.parts), tuning.split, launch);
}

}  // namespace ng::portable
