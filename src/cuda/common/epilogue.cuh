// The GPU's side of core/epilogue.hpp: the terms of a fragment of sums, their rounding, and the
// store from registers that suits any output.
#pragma once

#include "core/epilogue.hpp"
#include "cuda/common/fragments.hpp"

namespace ng {

// The place of a thread's first sum in the output, and how far the tile extends from there.
struct Corner {
  int group;
  int row;
  int col;
  int rows_left;
  int cols_left;

  __device__ bool has(int token, int col) const { return token < rows_left && col < cols_left; }
};

// Reads an FP32, FP16 or BF16 element, or gives 0, without a branch.
__device__ __forceinline__ float read_if(bool wanted, const Matrix& matrix, int64_t offset) {
  float wide = 0;
  uint16_t bits = 0;
  if (wanted && matrix.dtype == NG_FLOAT32) wide = static_cast<const float*>(matrix.data)[offset];
  if (wanted && matrix.dtype != NG_FLOAT32)
    bits = static_cast<const uint16_t*>(matrix.data)[offset];
  const float narrow = matrix.dtype == NG_FLOAT16 ? __half2float(__ushort_as_half(bits))
                                                  : __uint_as_float(uint32_t{bits} << 16);
  return matrix.dtype == NG_FLOAT32 ? wide : narrow;
}

// The `bias` and the `addend` of `apply_epilogue`, from global memory.
__device__ __forceinline__ auto bias_at(const Epilogue& epilogue, const Corner& corner) {
  return [&bias = epilogue.bias, &corner](int col) {
    const int64_t first = bias.offset(corner.group, 0, corner.col);
    return read_if(col < corner.cols_left, bias, first + col * bias.col_stride);
  };
}

__device__ __forceinline__ auto addend_at(const Epilogue& epilogue, const Corner& corner) {
  return [&addend = epilogue.addend, &corner](int token, int col) {
    const int64_t first = addend.offset(corner.group, corner.row, corner.col);
    return read_if(corner.has(token, col), addend, first + addend.offset(0, token, col));
  };
}

// Rounds two sums into a word.
template <ng_dtype kType>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (kType == NG_FLOAT16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <ng_dtype kType>
__device__ __forceinline__ uint2 round_quad(float4 sums) {
  return {round_pair<kType>(sums.x, sums.y), round_pair<kType>(sums.z, sums.w)};
}

// Rounds neighbouring sums to the 16-bit `type`.
template <int kCount>
__device__ __forceinline__ void round_pairs(ng_dtype type, const float (&sums)[kCount],
                                            uint32_t (&pairs)[kCount / 2]) {
  if (type == NG_FLOAT16) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pairs[i / 2] = round_pair<NG_FLOAT16>(sums[i], sums[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      pairs[i / 2] = round_pair<NG_BFLOAT16>(sums[i], sums[i + 1]);
  }
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// `pair(i)` gives the elements i and i + 1.
template <class Fragment, int kCount, class Element, class Pair, class GetPair>
__device__ __forceinline__ void store_pairs(const Matrix& out, bool paired, const Corner& corner,
                                            GetPair pair) {
  Element* first = out.at<Element>(corner.group, corner.row, corner.col);
  if (paired) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      Element* target = first + Fragment::token(i) * out.row_stride + Fragment::col(i);
      if (corner.has(Fragment::token(i), Fragment::col(i)))
        *reinterpret_cast<Pair*>(target) = pair(i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Pair both = pair(i / 2 * 2);
      Element* target = first + out.offset(0, Fragment::token(i), Fragment::col(i));
      if (corner.has(Fragment::token(i), Fragment::col(i))) *target = i % 2 == 0 ? both.x : both.y;
    }
  }
}

// Applies the epilogue and stores straight from registers, to an output of any type and strides.
// `paired` says that its rows are whole, aligned pairs.
template <class Fragment, int kCount>
__device__ __forceinline__ void finish(const Epilogue& epilogue, bool paired, const Corner& corner,
                                       float alpha, float (&sums)[kCount]) {
  apply_epilogue<Fragment>(epilogue, alpha, sums, bias_at(epilogue, corner),
                           addend_at(epilogue, corner));
  const Matrix& out = epilogue.out;
  if (out.dtype == NG_FLOAT32) {
    store_pairs<Fragment, kCount, float, float2>(
        out, paired, corner, [&](int i) { return make_float2(sums[i], sums[i + 1]); });
  } else {
    uint32_t pairs[kCount / 2];
    round_pairs(out.dtype, sums, pairs);
    store_pairs<Fragment, kCount, uint16_t, ushort2>(out, paired, corner, [&](int i) {
      return make_ushort2(pairs[i / 2] & 0xFFFF, pairs[i / 2] >> 16);
    });
  }
}

}  // namespace ng
