// Eight neighbouring elements in registers: how they are moved, measured and converted.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/kernel.hpp"
#include "core/quant_arithmetic.hpp"
#include "cuda/quantize/teams.hpp"

namespace ng::portable {

template <ng_dtype kType>
struct Chunk {
  static constexpr int kBytes = element_bytes(kType);
  static constexpr int kPerWord = 4 / kBytes;
  static constexpr int kWords = kChunk / kPerWord;
  using Element =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

  uint32_t words[kWords] = {};

  __device__ Element element(int i) const {
    return static_cast<Element>(words[i / kPerWord] >> i % kPerWord * kBytes * 8);
  }

  // The element must be 0 so far.
  __device__ void insert(int i, Element bits) {
    words[i / kPerWord] |= uint32_t{bits} << i % kPerWord * kBytes * 8;
  }

  __device__ float value(int i) const {
    if constexpr (kType == NG_FLOAT32) {
      return bits_to_float(words[i]);
    } else if constexpr (kType == NG_BFLOAT16) {
      return bits_to_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else if constexpr (kType == NG_FLOAT16) {
      return f16_to_float(element(i));
    } else {
      return e4m3_to_float(element(i));
    }
  }

  // Moves the chunk in pieces of up to 16 bytes that lie `stride` pieces apart.
  __device__ void load_whole(const void* from, int stride = 1) {
    if constexpr (kWords == 2) {
      const uint2 piece = *static_cast<const uint2*>(from);
      words[0] = piece.x, words[1] = piece.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 piece = static_cast<const uint4*>(from)[i / 4 * stride];
        words[i] = piece.x, words[i + 1] = piece.y, words[i + 2] = piece.z, words[i + 3] = piece.w;
      }
    }
  }

  __device__ void store_whole(void* to, int stride = 1) const {
    if constexpr (kWords == 2) {
      *static_cast<uint2*>(to) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        static_cast<uint4*>(to)[i / 4 * stride] = {words[i], words[i + 1], words[i + 2],
                                                   words[i + 3]};
      }
    }
  }
};

// The chunk whose elements are nearest to `function` of another's.
template <ng_dtype kTo, ng_dtype kFrom, class Function>
__device__ Chunk<kTo> convert(const Chunk<kFrom>& from, const Function& function) {
  Chunk<kTo> to;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair{function(from.value(i)), function(from.value(i + 1))};
    if constexpr (kTo == NG_FLOAT32) {
      to.insert(i, float_to_bits(pair.x));
      to.insert(i + 1, float_to_bits(pair.y));
    } else if constexpr (kTo == NG_BFLOAT16) {
      to.insert(i, float_to_bf16(pair.x));
      to.insert(i + 1, float_to_bf16(pair.y));
    } else if constexpr (kTo == NG_FLOAT16) {
      to.insert(i, float_to_f16(pair.x));
      to.insert(i + 1, float_to_f16(pair.y));
    } else {
#if __CUDA_ARCH__ >= 890
      to.words[i / 4] |= uint32_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)}
                         << i % 4 * 8;
#else
      to.insert(i, float_to_e4m3(pair.x));
      to.insert(i + 1, float_to_e4m3(pair.y));
#endif
    }
  }
  return to;
}

// The codes of a chunk under the scale that was computed for its own block. Choosing the method for
// each chunk, and not once for all, keeps the compiler from widening all chunks ahead of the
// branch, which would double the registers of 16-bit data.
template <ng_dtype kType>
__device__ Chunk<NG_FLOAT8_E4M3> encode(const Chunk<kType>& chunk, const Scaler& scaler,
                                        ng_scale_rule rule, bool pow2_scales) {
  if (Scaler::product_suffices(rule, pow2_scales)) {
    return convert<NG_FLOAT8_E4M3>(chunk, [&](float value) { return scaler.multiply(value); });
  }
  return convert<NG_FLOAT8_E4M3>(chunk, [&](float value) { return scaler.divide(value); });
}

// The same under any scale.
template <ng_dtype kType>
__device__ Chunk<NG_FLOAT8_E4M3> encode_any(const Chunk<kType>& chunk, const Scaler& scaler) {
  return convert<NG_FLOAT8_E4M3>(chunk, [&](float value) { return scaler.divide_any(value); });
}

// The largest magnitude among chunks, as FP32 bits. 16-bit elements are compared two at a time.
template <ng_dtype kType, int kCount>
__device__ uint32_t amax_of(const Chunk<kType> (&chunks)[kCount]) {
  Chunk<kType> largest;
  uint32_t& word = largest.words[0];
#pragma unroll
  for (const Chunk<kType>& chunk : chunks) {
#pragma unroll
    for (const uint32_t next : chunk.words) {
      word = kType == NG_FLOAT32 ? max(word, next & 0x7FFFFFFF) : __vmaxu2(word, next & 0x7FFF7FFF);
    }
  }
  return max(magnitude_bits(largest.value(0)), magnitude_bits(largest.value(1)));
}

// The maximum over each team of `size` threads, in all of its members. The whole CTA calls it.
__device__ inline uint32_t team_max(uint32_t value, int size) {
  constexpr uint32_t kWarp = 0xFFFFFFFF;
  if (size < 32) {
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      if (distance < size) value = max(value, __shfl_xor_sync(kWarp, value, distance));
    }
    return value;
  }
  value = __reduce_max_sync(kWarp, value);
  if (size == 32) return value;

  __shared__ uint32_t of_warp[32];
  const int lane = static_cast<int>(threadIdx.x % 32);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < size / 32 ? of_warp[lane] : 0;
  __syncthreads();  // The next call overwrites the array.
  return __reduce_max_sync(kWarp, value);
}

// Steps through a thread's share of a tile in one matrix, from chunk `first` on. What lies outside
// the tile reads as 0, and is not written. `kVector` needs unit column strides, aligned rows, and
// no partial chunk.
template <ng_dtype kType, bool kVector>
class Cursor {
 public:
  __device__ Cursor(const Matrix& matrix, const Teams& teams, const Share& share, int first = 0)
      : step_(matrix.offset(0, teams.row_step(), teams.col_step())),
        at_(matrix.at<Element>(share.group, share.row, share.col) + first * step_),
        col_stride_(matrix.col_stride),
        col_step_(teams.col_step()),
        chunks_left_(share.chunks - first),
        cols_left_(share.cols_left - first * col_step_) {}

  __device__ Chunk<kType> load() {
    Chunk<kType> chunk;
    if constexpr (kVector) {
      if (chunks_left_ > 0) chunk.load_whole(at_);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk.insert(i, has(i) ? at_[i * col_stride_] : Element{0});
    }
    skip();
    return chunk;
  }

  __device__ void store(const Chunk<kType>& chunk) {
    if constexpr (kVector) {
      if (chunks_left_ > 0) chunk.store_whole(at_);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (has(i)) at_[i * col_stride_] = chunk.element(i);
      }
    }
    skip();
  }

  __device__ void skip() {
    at_ += step_;
    --chunks_left_;
    cols_left_ -= col_step_;
  }

 private:
  using Element = typename Chunk<kType>::Element;

  __device__ bool has(int element) const { return chunks_left_ > 0 && element < cols_left_; }

  int64_t step_;
  Element* at_;
  int64_t col_stride_;
  int col_step_;
  int chunks_left_;
  int cols_left_;
};

// Calls `body` with this thread's share of each tile that falls to its team. All threads of a CTA
// make equally many calls, so `body` may synchronise them.
template <class Body>
__device__ void for_each_share(const QuantProblem& problem, const Teams& teams, const Body& body) {
  const int64_t tiles_per_cta = blockDim.x >> teams.size_shift;
#pragma unroll 1
  for (int64_t first = blockIdx.x * tiles_per_cta; first < teams.tiles.count;
       first += gridDim.x * tiles_per_cta) {
    body(teams.share(problem, first, static_cast<int>(threadIdx.x)));
  }
}

// Calls `body` with a std::integral_constant of a floating-point type.
template <class Body>
Status with_value_type(ng_dtype dtype, const Body& body) {
  if (dtype == NG_FLOAT32) return body(std::integral_constant<ng_dtype, NG_FLOAT32>{});
  if (dtype == NG_FLOAT16) return body(std::integral_constant<ng_dtype, NG_FLOAT16>{});
  return body(std::integral_constant<ng_dtype, NG_BFLOAT16>{});
}

}  // namespace ng::portable
