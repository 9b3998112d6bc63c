// A warp's way from a stage of the pipelined GEMM to its sums: read, widen, multiply, scale.
//
// Lane 4g + t has the sums of tokens 2t and 2t + 1 of every eight, with the g-th run of
// neighbouring rows of w: two rows for each fragment of 16. The tile loop orders a stage's tokens
// so that a lane has tokens 4t to 4t + 3 of every 16.
#pragma once

#include <cstdint>

#include "cuda/common/decode/nvfp4.hpp"
#include "cuda/portable/pipelined_params.cuh"
#include "cuda/ptx/ldmatrix.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/thread.cuh"

namespace ng::portable {

using decode::Run;

using ptx::uniform;

__device__ __forceinline__ uint32_t shared_start() {
  extern __shared__ __align__(128) char shared[];
  return ptx::opaque(static_cast<uint32_t>(__cvta_generic_to_shared(shared)));
}

template <class T = uint32_t>
__device__ __forceinline__ T* pointer(uint32_t shared) {
  return static_cast<T*>(__cvta_shared_to_generic(shared));
}

template <int kIndex>
struct Fragments {
  static constexpr Variant kVariant = variant_at(kIndex);
  static constexpr int kRowFragments = kVariant.warp_rows() / 16;
  static constexpr int kLaneRows = 2 * kRowFragments;
  static constexpr int kLaneTokens = 2 * kVariant.x().lane_groups;         // That are neighbours.
  static constexpr int kSteps = kVariant.recipe == Recipe::kE4m3 ? 2 : 4;  // The mmas of a slab.

  static constexpr int kXChunks = kVariant.x_bits() / 8;  // Of 16 bytes, for each lane and slab.

  // As they are stored: a slab of the warp's weights, and a chunk of eight tokens.
  struct WCodes {
    uint32_t words[kLaneRows][kVariant.w_bits() / 2];
    uint32_t nvfp4_scales[kLaneRows];
  };
  struct XCodes {
    uint32_t words[4];
  };

  struct Weights {
    uint32_t a[kRowFragments][kSteps][4];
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
    constexpr Variant v = kVariant;
    constexpr OperandLayout w = v.w();
    const uint32_t first = stage + row * w.row_bytes();
    WCodes codes = {};
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if constexpr (v.widens()) {
        const Place known{8 * i, slab * w.slab_bytes()};
        ptx::ld_shared(codes.words[i], address_of(w, first, run_source(lane(), w.bits), known));
      } else if (i % 2 == 0) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const Place known{8 * i, slab * w.slab_bytes() + 32 * step};
          uint32_t a[4];
          ptx::ldmatrix_x4(a, pointer(address_of(w, first, a_fragment_source(lane()), known)));
#pragma unroll
          for (int r = 0; r < 4; ++r) codes.words[i + r % 2][2 * step + r / 2] = a[r];
        }
      }
      if constexpr (v.nvfp4()) {
        codes.nvfp4_scales[i] =
            *pointer<uint8_t>(w_words(stage, row + first_row() + i, slab) + lane() % 4);
      }
    }
    return codes;
  }

  __device__ static __forceinline__ XCodes read_x(uint32_t stage, int token, int slab, int chunk) {
    constexpr Variant v = kVariant;
    constexpr OperandLayout x = v.x();
    const Place at = v.widens() ? run_source(lane(), x.bits) : b_fragment_source(lane());
    const Place known{token, slab * x.slab_bytes() + chunk * (v.widens() ? 16 : 64)};
    const uint32_t source = address_of(x, stage, at, known) + v.x_start();
    XCodes codes;
    v.widens() ? ptx::ld_shared(codes.words, source)
               : ptx::ldmatrix_x4(codes.words, pointer(source));
    return codes;
  }

  // The FP8 scales of a lane's rows in the slab at `k`. Without `any`, they are all one.
  __device__ static __forceinline__ void read_w_scales(const LoopParams& params, bool any,
                                                       uint32_t stage, int row, int slab, int k,
                                                       float (&scales)[kLaneRows]) {
    uint32_t words[kLaneRows];
    constexpr Variant v = kVariant;
    if (any || v.swapped) {
      ptx::ld_shared(words, w_words(stage, row + first_row(), slab));
    } else {
      words[0] = *pointer(w_words(stage, row, 0));
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      scales[i] = any ? decode(words[i], params.problem.w.scales, k + params.problem.w.k_offset)
                      : bits_to_float(words[v.swapped ? i : 0]);
    }
  }

  // Those of a lane's neighbouring tokens from `token` on.
  __device__ static __forceinline__ void read_x_scales(const LoopParams& params, bool any,
                                                       uint32_t stage, int token, int k,
                                                       float (&scales)[kLaneTokens]) {
    constexpr Variant v = kVariant;
    if constexpr (v.swapped) {
      static_assert(v.tokens % kScaleRun == 0);
      if (token % kScaleRun != 0) return;
      const float scale = *pointer<float>(stage + v.x_scale_start() + 4 * token);
#pragma unroll
      for (float& each : scales) each = scale;
      return;
    }
    uint32_t words[kLaneTokens];
    ptx::ld_shared(words, ptx::opaque(stage + 4 * first_token()) + v.x_scale_start() + 4 * token);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      scales[i] = any ? decode(words[i], params.problem.x.scales, k) : bits_to_float(words[i]);
    }
  }

  __device__ static __forceinline__ Weights widen(const WCodes& codes) {
    constexpr Variant v = kVariant;
    Weights weights;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      Run run;
      if constexpr (v.nvfp4()) {
        run = decode::Nvfp4 < v.bf16() ? NG_BFLOAT16
                                       : NG_FLOAT16 > ::run({codes.words[i][0], codes.words[i][1]},
                                                            codes.nvfp4_scales[i]);
      } else {
        run = run_of<v.widens()>(codes.words[i]);
      }
#pragma unroll
      for (int r = 0; r < 2 * kSteps; ++r)
        weights.a[i / 2][r / 2][r % 2 * 2 + i % 2] = run.pairs[r];
    }
    return weights;
  }

  // Adds a chunk's products with groups of eight tokens.
  template <int kGroups>
  __device__ static __forceinline__ void multiply(const Weights& weights, int chunk,
                                                  const XCodes (&codes)[kGroups],
                                                  Sums (&products)[kGroups]) {
    constexpr Variant v = kVariant;
    // The mmas may go back and forth, so that each shares an operand with the one before. That
    // slows the NVFP4 loops.
    constexpr bool kWinds = v.fp8() && !v.streams();
    constexpr bool kWidensX = v.widens() && v.x_bits() == 8;
    Run b[kGroups];
#pragma unroll
    for (int j = 0; j < kGroups; ++j) b[j] = run_of<kWidensX>(codes[j].words);
#pragma unroll
    for (int step = 0; step < kSteps / kXChunks; ++step) {
#pragma unroll
      for (int turn = 0; turn < kRowFragments * kGroups; ++turn) {
        const int i =
            !kWinds || step % 2 == 0 ? turn / kGroups : kRowFragments - 1 - turn / kGroups;
        const int j =
            !kWinds || turn / kGroups % 2 == 0 ? turn % kGroups : kGroups - 1 - turn % kGroups;
        const auto& a = weights.a[i][chunk * kSteps / kXChunks + step];
        const uint32_t* const pairs = b[j].pairs + 2 * step;
        auto& d = products[j].values[i];
        if constexpr (v.recipe == Recipe::kE4m3) {
          ptx::mma_m16n8k32_e4m3(d, a, pairs[0], pairs[1]);
        } else {
          ptx::mma_m16n8k16<v.bf16()>(d, a, pairs[0], pairs[1]);
        }
      }
    }
  }

  // Only FP8 has scales to apply.
  __device__ static __forceinline__ void promote(Sums products, const float (&w_scales)[kLaneRows],
                                                 const float* x_scales, Sums& sums) {
    constexpr Variant v = kVariant;
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      const float scale = v.fp8() ? x_scales[i % 2] * w_scales[i / 2] : 1;
      sums.at(i / 2, i % 2) = fmaf(scale, products.at(i / 2, i % 2), sums.at(i / 2, i % 2));
    }
  }

 private:
  __device__ static uint32_t w_words(uint32_t stage, int row, int slab) {
    constexpr Variant v = kVariant;
    return stage + v.w_scale_start() + 4 * (slab * v.rows + row);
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
template <int kIndex>
__device__ __forceinline__ void require_instructions() {
#if __CUDA_ARCH__ < 890
  if constexpr (variant_at(kIndex).recipe == Recipe::kE4m3) __trap();
#endif
}

}  // namespace ng::portable
