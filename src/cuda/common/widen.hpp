// Exact widening of FP8 and FP4 codes to pairs of 16-bit numbers, with what SM80 has.
//
// The fields only move, so the exponent keeps its narrow bias: each result is the code's value
// times a power of two, which the GEMM takes out of its finished sums.
#pragma once

#include <cstdint>

#include "core/formats.hpp"
#include "cuda/ptx/lop3.cuh"
#include "cuda/ptx/prmt.cuh"

namespace ng::portable {

// What a widened operand is too small by.
inline constexpr float kE4m3Deficit = 0x1p8F;
inline constexpr float kNvfp4F16Deficit = 0x1p7F;
inline constexpr float kNvfp4Bf16Deficit = 0x1p8F;

// Codes 2 * pair and the next of a word, as FP16 times 2^-8. A NaN may also spoil its neighbour,
// which is in the same row and so meets only sums that are NaN anyway.
NG_HOST_DEVICE uint32_t widen_e4m3(uint32_t codes, int pair) {
  constexpr uint32_t kFields = 0xBF80BF80;
  const uint32_t moved = ptx::prmt(codes, 0, pair == 0 ? 0x9180 : 0xB3A2) << 7;
  // Adding one to the magnitude carries into the exponent's top bit for NaN alone.
  // Written with operators, the choice of bits compiles to two instructions.
  using ptx::kLopA, ptx::kLopB, ptx::kLopC;
  return ptx::lop3<kLopA ^ (kLopB & ~kLopC)>(moved, moved + 0x00800080, kFields);
}

// The two codes in one byte of a word, as FP16 times 2^-14 or BF16 times 2^-126.
template <bool kBf16>
NG_HOST_DEVICE uint32_t widen_e2m1(uint32_t codes, int pair) {
  const uint32_t apart =
      ptx::prmt(codes & 0x0F0F0F0F, codes >> 4 & 0x0F0F0F0F, 0x8480 + 0x0101 * pair);
  return kBf16 ? apart * 0x1040 & 0x81C081C0 : (apart << 9 | apart << 12) & 0x8E008E00;
}

#ifdef __CUDACC__

// Sixteen consecutive elements of a row.
struct Run {
  uint32_t pairs[8];
};

__device__ __forceinline__ Run widen_e4m3_run(uint4 codes) {
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  Run run;
#pragma unroll
  for (int i = 0; i < 8; ++i) run.pairs[i] = widen_e4m3(words[i / 2], i % 2);
  return run;
}

template <class Pair>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const Pair product = __hmul2(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// The scale is raised as far as its format allows, to 2^7 or 2^118 times its value. The products
// have six significant bits and are multiples of 2^-18, so they are exact.
template <bool kBf16>
__device__ __forceinline__ Run widen_nvfp4_run(uint2 codes, uint32_t scale_code) {
  constexpr uint32_t kTwoToThe15 = 0x78007800;
  const uint32_t low = widen_e4m3((scale_code & 0x7F) * 0x0101, 0);
  const uint32_t scale =
      kBf16
          ? ptx::prmt(float_to_bits(f16_to_float(static_cast<uint16_t>(low)) * 0x1p126F), 0, 0x3232)
          : multiply_pairs<__half2>(low, kTwoToThe15);
  Run run;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t pair = widen_e2m1<kBf16>(i < 4 ? codes.x : codes.y, i % 4);
    run.pairs[i] =
        kBf16 ? multiply_pairs<__nv_bfloat162>(pair, scale) : multiply_pairs<__half2>(pair, scale);
  }
  return run;
}

#endif

}  // namespace ng::portable
