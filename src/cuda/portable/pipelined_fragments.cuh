// A warp's way from a stage of the pipelined GEMM to its sums: read, widen, multiply, scale.
//
// Lane 4g + t has the sums of tokens 2t and 2t + 1 of every eight, with the g-th run of
// neighbouring rows of w: two rows for each fragment of 16. The tile loop orders a stage's tokens
// so that a lane has tokens 4t to 4t + 3 of every 16.
#pragma once

#include <cstdint>

#include "cuda/common/decode/int4.hpp"
#include "cuda/common/decode/mxfp4.hpp"
#include "cuda/common/decode/nvfp4.hpp"
#include "cuda/portable/pipelined_params.cuh"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable {

using decode::Run;
using ptx::shared_at;
using ptx::uniform;

__device__ __forceinline__ uint32_t shared_start() {
  extern __shared__ __align__(128) char shared[];
  return ptx::opaque(ptx::address_of(shared));
}

template <Variant kVariant>
struct Fragments {
  static constexpr int kGroups = kVariant.tokens / 8;
  static constexpr int kRowFragments = kVariant.warp_rows() / 16;
  static constexpr int kLaneRows = 2 * kRowFragments;
  static constexpr int kLaneTokens = 2 * kVariant.x().lane_groups;         // That are neighbours.
  static constexpr int kSteps = kVariant.recipe == Recipe::kE4m3 ? 2 : 4;  // The mmas of a slab.

  static constexpr int kXChunks = kVariant.x_bits() / 8;  // Of 16 bytes, for each lane and slab.

  // As they are stored: a slab of the warp's weights, and a chunk of eight tokens.
  struct WCodes {
    uint32_t words[kLaneRows][kVariant.w_bits() / 2];
    uint32_t scales[kLaneRows];       // NVFP4's byte, or the word of the slab's blocks,
    uint32_t zero_points[kLaneRows];  // and likewise.
  };
  struct XCodes {
    uint32_t words[4];
  };

  struct Weights {
    uint32_t a[kRowFragments][kSteps][4];
    float block_scales[kSlabBlocks][kLaneRows];
  };

  // Of eight tokens.
  struct Sums {
    float values[kRowFragments][4] = {};

    __device__ float& at(int row, int token) { return values[row / 2][row % 2 * 2 + token]; }
  };

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_row() { return lane() / 4 * kLaneRows; }
  __device__ static int first_token() { return lane() % 4 * kLaneTokens; }

  // `row` is the warp's first in the tile.
  __device__ static __forceinline__ WCodes read_w(uint32_t stage, int row, int slab) {
    constexpr OperandLayout w = kVariant.w();
    const uint32_t first = stage + row * w.row_bytes();
    WCodes codes = {};
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if constexpr (kVariant.blocks()) {
#pragma unroll
        for (int block = 0; block < kSlabBlocks; ++block) {
          const Place known{8 * i, slab * w.slab_bytes() + 16 * block};
          ptx::ld_shared(codes.words[i][block],
                         address_of(w, first, block_source(lane(), w.bits), known));
        }
      } else if constexpr (kVariant.widens()) {
        const Place known{8 * i, slab * w.slab_bytes()};
        ptx::ld_shared(codes.words[i], address_of(w, first, run_source(lane(), w.bits), known));
      } else if (i % 2 == 0) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const Place known{8 * i, slab * w.slab_bytes() + 32 * step};
          uint32_t a[4];
          ptx::ldmatrix_x4(
              a, &shared_at<uint32_t>(address_of(w, first, a_fragment_source(lane()), known)));
#pragma unroll
          for (int r = 0; r < 4; ++r) codes.words[i + r % 2][2 * step + r / 2] = a[r];
        }
      }
      if constexpr (kVariant.nvfp4()) {
        codes.scales[i] =
            shared_at<uint8_t>(w_words(stage, row + first_row() + i, slab) + lane() % 4);
      }
    }
    if constexpr (kVariant.blocks()) {
      ptx::ld_shared(codes.scales, w_words(stage, row + first_row(), slab));
      ptx::ld_shared(codes.zero_points,
                     stage + kVariant.zero_point_start() + 4 * (row + first_row()));
    }
    return codes;
  }

  __device__ static __forceinline__ XCodes read_x(uint32_t stage, int token, int slab, int chunk) {
    constexpr OperandLayout x = kVariant.x();
    constexpr bool kInRuns = kVariant.widens() && !kVariant.blocks();
    const Place at = kVariant.blocks() ? block_source(lane(), x.bits)
                     : kInRuns         ? run_source(lane(), x.bits)
                                       : b_fragment_source(lane());
    const Place known{token, slab * x.slab_bytes() + chunk * (kInRuns ? 16 : 64)};
    const uint32_t source = address_of(x, stage, at, known) + kVariant.x_start();
    XCodes codes;
    kVariant.widens() ? ptx::ld_shared(codes.words, source)
                      : ptx::ldmatrix_x4(codes.words, &shared_at<uint32_t>(source));
    return codes;
  }

  // The FP8 scales of a lane's rows in the slab at `k`. Without `any`, they are all one.
  __device__ static __forceinline__ void read_w_scales(const LoopParams& params, bool any,
                                                       uint32_t stage, int row, int slab, int k,
                                                       float (&scales)[kLaneRows]) {
    uint32_t words[kLaneRows];
    if (any || kVariant.swapped) {
      ptx::ld_shared(words, w_words(stage, row + first_row(), slab));
    } else {
      words[0] = shared_at<uint32_t>(w_words(stage, row, 0));
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scales[i] = any ? decode(words[i], params.problem.w.scales, k + params.problem.w.k_offset)
                      : bits_to_float(words[kVariant.swapped ? i : 0]);
    }
  }

  // Those of a lane's neighbouring tokens from `token` on.
  __device__ static __forceinline__ void read_x_scales(const LoopParams& params, bool any,
                                                       uint32_t stage, int token, int k,
                                                       float (&scales)[kLaneTokens]) {
    if constexpr (kVariant.swapped) {
      static_assert(kVariant.tokens % kScaleRun == 0);
      if (token % kScaleRun != 0) return;
      const float scale = shared_at<float>(stage + kVariant.x_scale_start() + 4 * token);
#pragma unroll
      for (float& each : scales) each = scale;
      return;
    }
    uint32_t words[kLaneTokens];
    ptx::ld_shared(words,
                   ptx::opaque(stage + 4 * first_token()) + kVariant.x_scale_start() + 4 * token);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      scales[i] = any ? decode(words[i], params.problem.x.scales, k) : bits_to_float(words[i]);
    }
  }

  // Only blocks need the slab's `k`.
  __device__ static __forceinline__ Weights widen(const LoopParams& params, const WCodes& codes,
                                                  int k) {
    if constexpr (kVariant.blocks()) {
      constexpr ng_dtype kType = kVariant.bf16() ? NG_BFLOAT16 : NG_FLOAT16;
      return kVariant.scales_tokens() || params.problem.w.format.element == Element::kE2m1
                 ? widen_blocks<decode::UnscaledMxfp4<kType>>(params.groups, codes, k)
                 : widen_blocks<decode::Decoder<NG_FORMAT_INT4, kType>>(params.groups, codes, k);
    } else {
      return widen_runs(codes);
    }
  }

  // Adds a chunk's products with groups of eight tokens.
  template <int kCount>
  __device__ static __forceinline__ void multiply(const Weights& weights, int chunk,
                                                  const XCodes (&codes)[kCount],
                                                  Sums (&products)[kCount]) {
    // The mmas may go back and forth, so that each shares an operand with the one before. That
    // slows the NVFP4 loops.
    constexpr bool kWinds = kVariant.fp8() && !kVariant.streams();
    constexpr bool kWidensX = kVariant.widens() && kVariant.x_bits() == 8;
    Run b[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) b[j] = run_of<kWidensX>(codes[j].words);
#pragma unroll
    for (int step = 0; step < kSteps / kXChunks; ++step) {
#pragma unroll
      for (int turn = 0; turn < kRowFragments * kCount; ++turn) {
        const int i = !kWinds || step % 2 == 0 ? turn / kCount : kRowFragments - 1 - turn / kCount;
        const int j =
            !kWinds || turn / kCount % 2 == 0 ? turn % kCount : kCount - 1 - turn % kCount;
        const auto& a = weights.a[i][chunk * kSteps / kXChunks + step];
        const uint32_t* const pairs = b[j].pairs + 2 * step;
        auto& d = products[j].values[i];
        if constexpr (kVariant.recipe == Recipe::kE4m3) {
          ptx::mma_m16n8k32_e4m3(d, a, pairs[0], pairs[1]);
        } else {
          ptx::mma_m16n8k16<kVariant.bf16()>(d, a, pairs[0], pairs[1]);
        }
      }
    }
  }

  // FP8 has scales of both operands to apply, and blocks those of the weights.
  __device__ static __forceinline__ void promote(Sums products, const float (&w_scales)[kLaneRows],
                                                 const float* x_scales, Sums& sums) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      float product = products.at(i / 2, i % 2);
      float scale = kVariant.fp8() || kVariant.blocks() ? w_scales[i / 2] : 1;
      if constexpr (kVariant.fp8()) {
        scale *= x_scales[i % 2];
      } else if constexpr (kVariant.scales_tokens()) {
        // A block of zeros may have any scale, whose product with a token's could overflow.
        product *= scale;
        scale = x_scales[i % 2];
      }
      sums.at(i / 2, i % 2) = fmaf(scale, product, sums.at(i / 2, i % 2));
    }
  }

 private:
  __device__ static __forceinline__ Weights widen_runs(const WCodes& codes) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      Run run;
      if constexpr (kVariant.nvfp4()) {
        constexpr ng_dtype kType = kVariant.bf16() ? NG_BFLOAT16 : NG_FLOAT16;
        run = decode::Nvfp4<kType>::run({codes.words[i][0], codes.words[i][1]}, codes.scales[i]);
      } else {
        run = run_of<kVariant.widens()>(codes.words[i]);
      }
#pragma unroll
      for (int r = 0; r < 2 * kSteps; ++r)
        weights.a[i / 2][r / 2][r % 2 * 2 + i % 2] = run.pairs[r];
    }
    return weights;
  }

  template <class Decoder>
  __device__ static __forceinline__ Weights widen_blocks(const decode::Groups& groups,
                                                         const WCodes& codes, int k) {
    Weights weights;
#pragma unroll
    for (int turn = 0; turn < kSlabBlocks * kLaneRows; ++turn) {
      const int i = turn % kLaneRows;
      const int own = turn / kLaneRows;
      const int block = static_cast<unsigned>(k) / kSmallBlock + own;
      const uint32_t zero_points = groups.zero_points(codes.zero_points[i], block);
      weights.block_scales[own][i] =
          Decoder::scale(groups.scale(codes.scales[i], block), groups.is_f16);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        weights.a[i / 2][2 * own + pair / 2][pair % 2 * 2 + i % 2] =
            Decoder::neighbours(codes.words[i][own], pair, zero_points);
      }
    }
    return weights;
  }

  __device__ static uint32_t w_words(uint32_t stage, int row, int slab) {
    return stage + kVariant.w_scale_start() + 4 * (slab * kVariant.rows + row);
  }

  // A block scale from the word that the loader left, which may hold four UE8M0 bytes.
  __device__ static float decode(uint32_t word, const Matrix& scales, uint32_t k) {
    const float unpacked = ue8m0_to_float(static_cast<uint8_t>(word >> (k / kScaleBlock % 4U * 8)));
    return bits_to_float(detail::choose(scales.dtype == NG_FLOAT32, word, float_to_bits(unpacked)));
  }

  // FP8 or 16-bit codes as the mma takes them.
  template <bool kWidens, int kCount>
  __device__ static __forceinline__ Run run_of(const uint32_t (&words)[kCount]) {
    if constexpr (kWidens) {
      return decode::E4m3::run({words[0], words[1], words[2], words[3]});
    } else {
      Run run = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) run.pairs[i] = words[i];
      return run;
    }
  }
};

// The planner offers the FP8 instruction only where the build has it.
template <Variant kVariant>
__device__ __forceinline__ void require_instructions() {
#if __CUDA_ARCH__ < 890
  if constexpr (kVariant.recipe == Recipe::kE4m3) __trap();
#endif
}

}  // namespace ng::portable
