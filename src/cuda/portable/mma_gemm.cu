// The GEMM for any format, grouping, strides and alignment, on SM80 and later.
//
// A block computes a 64x64 tile of the output. For each 128 of K, all threads copy both operands
// into shared memory as 16-bit elements with K contiguous and zeros past the edges, along with
// their scales. After a barrier each warp multiplies its quadrant, and a second barrier frees the
// memory. The finished sums pass through the same memory, so that stores follow the output's
// layout.
//
// Every element is summed in K order by the same instructions, so its bits do not depend on M.
#include "core/block_scales.hpp"
#include "core/epilogue.hpp"
#include "core/formats.hpp"
#include "core/four_bit.hpp"
#include "cuda/common/token_tiles.hpp"
#include "cuda/launch.cuh"
#include "cuda/portable/gemm_kernels.hpp"
#include "cuda/portable/mma_layout.hpp"
#include "cuda/portable/tile_order.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {
namespace {

using OperandTile = uint16_t[kTile][kOperandPitch];
using Sums = float[kRowFragments][kColFragments][4];

// E4M3 is multiplied as FP16: exactly, with true FP32 sums, and on GPUs without FP8 tensor cores.
__device__ __forceinline__ uint16_t widen(uint8_t code) { return e4m3x2_to_f16x2(code); }
__device__ __forceinline__ uint16_t widen(uint16_t code) { return code; }

__device__ __forceinline__ uint4 widen_eight(uint32_t first, uint32_t second) {
  return {e4m3x2_to_f16x2(static_cast<uint16_t>(first)),
          e4m3x2_to_f16x2(static_cast<uint16_t>(first >> 16)),
          e4m3x2_to_f16x2(static_cast<uint16_t>(second)),
          e4m3x2_to_f16x2(static_cast<uint16_t>(second >> 16))};
}

// The `rows` by `depth` elements that start at [group, row, k] of an operand.
struct Window {
  int64_t group;
  int64_t row;
  int rows;
  int k;
  int depth;
};

// kBlock is the K extent of a block of scales.
template <int kBlock>
struct Stage {
  static constexpr int kBlocks = kTileDepth / kBlock;
  // A small block is one span. A large one is two if w starts in the middle of it.
  static constexpr int kSpans = kBlock == kSmallBlock ? kBlocks : 2;
  alignas(16) OperandTile x;
  alignas(16) OperandTile w;
  float x_scale[kBlocks][kTile];
  float w_scale[kSpans][kTile];
};

template <int kBlock>
union Shared {
  Stage<kBlock> stage;
  float sums[kTile][kTile + 1];  // With an odd pitch, neither rows nor columns share a bank.
};
static_assert(sizeof(Shared<kSmallBlock>) <= 48 * 1024);

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }

template <class Code>
__device__ __forceinline__ void load_codes(const Matrix& matrix, const Window& window,
                                           OperandTile& target) {
  const auto [group, row, rows, k, depth] = window;
  constexpr int kChunk = sizeof(uint4) / sizeof(Code);
  constexpr int kRowChunks = kTileDepth / kChunk;
  constexpr int kRowsPerPass = kBlockThreads / kRowChunks;
  constexpr int kPasses = kTile / kRowsPerPass;
  const Code* origin = matrix.at<Code>(group, row, k);

  if (matrix.col_stride == 1 && matrix.row_stride % kChunk == 0 && depth % kChunk == 0 &&
      reinterpret_cast<uintptr_t>(origin) % sizeof(uint4) == 0) {
    const int first_row = thread_index() / kRowChunks;
    const int col = thread_index() % kRowChunks * kChunk;
    uint4 chunks[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int tile_row = first_row + pass * kRowsPerPass;
      if (tile_row < rows && col < depth) {
        chunks[pass] = *reinterpret_cast<const uint4*>(origin + matrix.offset(0, tile_row, col));
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint4 codes = chunks[pass];
      auto* const wide = reinterpret_cast<uint4*>(&target[first_row + pass * kRowsPerPass][col]);
      wide[0] = sizeof(Code) == 1 ? widen_eight(codes.x, codes.y) : codes;
      if constexpr (sizeof(Code) == 1) wide[1] = widen_eight(codes.z, codes.w);
    }
    return;
  }

#pragma unroll 8
  for (int pass = 0; pass < kTile * kTileDepth / kBlockThreads; ++pass) {
    const Position at =
        coalesced_position(matrix, kTileDepth, pass * kBlockThreads + thread_index());
    const bool inside = at.row < rows && at.col < depth;
    target[at.row][at.col] = widen(inside ? origin[matrix.offset(0, at.row, at.col)] : Code{0});
  }
}

// Only in NVFP4 is an element times its scale exact in both 16-bit formats. The other 4-bit
// formats' scales multiply the sum of each small block.
NG_HOST_DEVICE bool scales_partial_sums(const Format& format) {
  return format.packed() && format.scale_type != ScaleType::kUe4m3;
}

template <bool kBf16>
__device__ __forceinline__ void load_nibbles(const Operand& operand, const Window& window,
                                             OperandTile& target) {
  constexpr int kRowBlocks = kTileDepth / kNvfp4Block;
#pragma unroll 1
  for (int index = thread_index(); index < kTile * kRowBlocks; index += kBlockThreads) {
    const Position at = coalesced_position(operand.codes, kRowBlocks, index);
    const int64_t row = window.row + at.row;
    const int col = at.col * kNvfp4Block;
    const int k = window.k + col;
    const bool inside = at.row < window.rows && col < window.depth;
    const int block = k / operand.scale_k();
    const bool folds = inside && !scales_partial_sums(operand.format);
    const float scale = folds ? load_group_scale(operand, window.group, row, block) : 1;
#pragma unroll 4
    for (int i = 0; i < kNvfp4Block; ++i) {
      const float value =
          inside ? scale * load_unscaled(operand, window.group, row, k + i, block) : 0;
      target[at.row][col + i] = kBf16 ? float_to_bf16(value) : float_to_f16(value);
    }
  }
}

template <bool kBf16>
__device__ __forceinline__ void load_operand(const Operand& operand, const Window& window,
                                             OperandTile& target) {
  if (operand.format.packed()) {
    load_nibbles<kBf16>(operand, window, target);
  } else if (!kBf16 && operand.format.element == Element::kE4m3) {
    load_codes<uint8_t>(operand.codes, window, target);
  } else {
    load_codes<uint16_t>(operand.codes, window, target);
  }
}

// Half of the threads serve a row of x each, and the others a row of w.
template <int kBlock>
__device__ __forceinline__ void load_scales(const GemmProblem& problem, const OutputTile& tile,
                                            int k, int depth, Stage<kBlock>& stage) {
  using Scales = BlockScales<kBlock>;
  static_assert(kBlockThreads == 2 * kTile);
  const int i = thread_index() % kTile;
  if (thread_index() < kTile) {
#pragma unroll
    for (int block = 0; block < Stage<kBlock>::kBlocks; ++block) {
      const bool inside = i < tile.rows && (block == 0 || block * kBlock < depth);
      stage.x_scale[block][i] =
          inside ? Scales::of_x(problem, tile.group, tile.row + i, k + block * kBlock) : 0;
    }
    return;
  }
  for (int span = 0, start = 0; start < depth; ++span, start += Scales::span(problem)) {
    float& scale = stage.w_scale[span][i] = 0;
    if (i >= tile.cols) continue;
    const Operand& w = problem.w;
    scale = kBlock == kSmallBlock && w.format.packed()
                ? load_group_scale(w, tile.group, tile.col + i, (k + start) / w.scale_k())
                : Scales::of_w(problem, tile.group, tile.col + i, k + start);
  }
}

// Adds the product over [start, end) of the stage's K to the warp's `partial`.
template <bool kBf16, int kBlock>
__device__ __forceinline__ void multiply(const Stage<kBlock>& stage, int start, int end,
                                         Sums& partial) {
  for (int k = start; k < end; k += kMmaDepth) {
    uint32_t a[kRowFragments][4];
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
      const Position at = x_fragment_source(thread_index(), i);
      ptx::ldmatrix_x4(a[i], &stage.x[at.row][k + at.col]);
    }
#pragma unroll
    for (int j = 0; j < kColFragments; j += 2) {
      uint32_t b[4];
      const Position at = w_fragment_source(thread_index(), j);
      ptx::ldmatrix_x4(b, &stage.w[at.row][k + at.col]);
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        ptx::mma_m16n8k16<kBf16>(partial[i][j], a[i], b[0], b[1]);
        ptx::mma_m16n8k16<kBf16>(partial[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }
}

// Calls `visit(i, j, index, position)` for each of the thread's sums.
template <class Visitor>
__device__ __forceinline__ void for_each_sum(Visitor visit) {
#pragma unroll
  for (int i = 0; i < kRowFragments; ++i) {
#pragma unroll
    for (int j = 0; j < kColFragments; ++j) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        visit(i, j, index, sum_position(thread_index(), i, j, index));
      }
    }
  }
}

template <bool kBf16, int kBlock>
__device__ __forceinline__ void compute_tile(const GemmProblem& problem, const OutputTile& tile,
                                             Shared<kBlock>& shared) {
  using Scales = BlockScales<kBlock>;
  Stage<kBlock>& stage = shared.stage;
  Sums sums = {};
  for (int k = 0; k < problem.k; k += kTileDepth) {
    const int depth = piece_length(problem.k, k, kTileDepth);
    load_scales(problem, tile, k, depth, stage);
    load_operand<kBf16>(problem.x, {tile.group, tile.row, tile.rows, k, depth}, stage.x);
    load_operand<kBf16>(problem.w, {tile.group, tile.col, tile.cols, k, depth}, stage.w);
    __syncthreads();

    for (int span = 0, start = 0; start < depth; ++span, start += Scales::span(problem)) {
      const int block = kBlock == kSmallBlock ? span : 0;
      Sums partial = {};
      multiply<kBf16>(stage, start, min(start + Scales::span(problem), depth), partial);
      for_each_sum([&](int i, int j, int index, Position at) {
        const float x_scale = stage.x_scale[block][at.row];
        const float w_scale = stage.w_scale[span][at.col];
        float& sum = sums[i][j][index];
        // A block of zeros may have any UE8M0 scale, whose product with another could overflow.
        sum = kBlock == kSmallBlock ? fmaf(x_scale, w_scale * partial[i][j][index], sum)
                                    : fmaf(x_scale * w_scale, partial[i][j][index], sum);
      });
    }
    __syncthreads();
  }

  for_each_sum([&](int i, int j, int index, Position at) {
    shared.sums[at.row][at.col] = sums[i][j][index];
  });
  __syncthreads();
  for (int index = thread_index(); index < kTile * kTile; index += kBlockThreads) {
    const Position at = coalesced_position(problem.epilogue.out, kTile, index);
    if (at.row < tile.rows && at.col < tile.cols) {
      finish_element(problem, tile.group, tile.row + at.row, tile.col + at.col,
                     shared.sums[at.row][at.col]);
    }
  }
  __syncthreads();
}

template <bool kBf16, int kBlock>
__global__ void __launch_bounds__(kBlockThreads)
    mma_gemm(const __grid_constant__ GemmProblem problem,
             const __grid_constant__ TokenTileList list, const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
  __shared__ Shared<kBlock> shared;
  const TileOrder<kTile, kTile> tiles(problem, list);
  for (int64_t index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
    compute_tile<kBf16>(problem, tiles[index], shared);
  }
}

}  // namespace

Status launch_mma_gemm(const GemmProblem& problem, const Config& /*config*/, const Launch& launch) {
  constexpr int kBlocksPerSm = 4;
  TokenTileList list;
  NG_TRY(prepare_token_tiles(problem, kTile, launch.scratch, launch, list));
  const int64_t blocks = blocks_wanted(problem, kTile, kTile, kBlocksPerSm * launch.target.sms());
  const cuda::Grid grid{.blocks = cuda::blocks_for(blocks, launch.target),
                        .threads = kBlockThreads};
  const bool is_bf16 = problem.x.codes.dtype == NG_BFLOAT16;
  if (has_small_blocks(problem) || scales_partial_sums(problem.w.format)) {
    return is_bf16 ? cuda::launch_kernel<mma_gemm<true, kSmallBlock>>(grid, launch, problem, list)
                   : cuda::launch_kernel<mma_gemm<false, kSmallBlock>>(grid, launch, problem, list);
  }
  return is_bf16 ? cuda::launch_kernel<mma_gemm<true, kScaleBlock>>(grid, launch, problem, list)
                 : cuda::launch_kernel<mma_gemm<false, kScaleBlock>>(grid, launch, problem, list);
}

}  // namespace ng::portable
