// The arithmetic on chunks, which all of these kernels share so that they give the same bits.
//
// A row's squares are added in one order, however many threads there are: along each chunk; then
// the 16 chunks of a tile in a butterfly, furthest first; then tile t to the sum of lane t % 32, in
// turn; and last the lanes in a butterfly.
#pragma once

#include "core/quant_arithmetic.hpp"
#include "cuda/common/fast_math.cuh"
#include "cuda/prologue/kernels.hpp"
#include "cuda/quantize/chunk.cuh"

namespace ng::portable {

// The chunk whose element i is nearest to `value(i)`.
template <ng_dtype kType, class Value>
__device__ Chunk<kType> make_chunk(const Value& value) {
  Chunk<kType> chunk;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair{value(i), value(i + 1)};
    if constexpr (kType == NG_FLOAT32) {
      chunk.words[i] = float_to_bits(pair.x);
      chunk.words[i + 1] = float_to_bits(pair.y);
    } else if constexpr (kType == NG_BFLOAT16) {
      const __nv_bfloat162 packed = __float22bfloat162_rn(pair);
      memcpy(&chunk.words[i / 2], &packed, sizeof packed);
    } else {
      const __half2 packed = __float22half2_rn(pair);
      memcpy(&chunk.words[i / 2], &packed, sizeof packed);
    }
  }
  return chunk;
}

template <ng_dtype kType>
__device__ Chunk<kType> add_chunks(const Chunk<kType>& a, const Chunk<kType>& b) {
  return make_chunk<kType>([&](int i) { return a.value(i) + b.value(i); });
}

template <int kLanes>
__device__ float butterfly_sum(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// The sum of a tile's squares, in all members of its team.
template <ng_dtype kType, int kChunks>
__device__ float tile_squares(const Chunk<kType> (&chunks)[kChunks]) {
  float sums[kChunks] = {};
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      sums[c] = fmaf(chunks[c].value(i), chunks[c].value(i), sums[c]);
  }
  static_assert(kChunks == 1 || kChunks == 2 || kChunks == 4);
  if constexpr (kChunks == 2) sums[0] += sums[1];
  if constexpr (kChunks == 4) sums[0] = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  return butterfly_sum<team_size(kChunks)>(sums[0]);
}

// From each lane's sum of its tiles. A whole warp calls it.
__device__ inline float inverse_rms(float lane_squares, float inverse_cols, float eps) {
  return rsqrtf(fmaf(butterfly_sum<32>(lane_squares), inverse_cols, eps));
}

// From 16 neighbouring elements to the even ones and the odd ones.
template <ng_dtype kType>
__device__ void separate(Chunk<kType>& first, Chunk<kType>& second) {
  const Chunk<kType> halves[2]{first, second};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t low = halves[i / 2].words[i % 2 * 2];
    const uint32_t high = halves[i / 2].words[i % 2 * 2 + 1];
    first.words[i] = __byte_perm(low, high, 0x5410);
    second.words[i] = __byte_perm(low, high, 0x7632);
  }
}

// Choosing the function for each chunk keeps the compiler from widening all chunks ahead of the
// branch, for which there are too few registers.
template <ng_dtype kType>
__device__ Chunk<kType> activate_chunk(const Activation& activation, const Chunk<kType>& gate,
                                       const Chunk<kType>& up, float up_scale = 1) {
  return with_function(activation.function, [&](auto function) {
    return make_chunk<kType>([&](int i) {
      return activate<cuda::FastMath, decltype(function)::value>(activation, gate.value(i),
                                                                 up.value(i) * up_scale);
    });
  });
}

}  // namespace ng::portable
