// The epilogue for four neighbouring columns of any number of rows.
#pragma once

#include <cstdint>

#include "core/epilogue.hpp"

namespace ng::portable {

// Whether every fourth element of the output starts one aligned store, with nothing else to load.
inline bool takes_whole_quads(const Epilogue& epilogue) {
  const Matrix& out = epilogue.out;
  return !epilogue.addend.present() && out.col_stride == 1 && out.row_stride % 4 == 0 &&
         out.group_stride % 4 == 0 && is_aligned(out.data, 4 * element_bytes(out.dtype));
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// It gives the bits of `finish_element`: an absent step multiplies by 1 or adds -0.
class QuadWriter {
 public:
  __device__ __forceinline__ QuadWriter(const GemmProblem& problem, bool whole_quads, int64_t group,
                                        int64_t col)
      : problem_(problem), group_(group), col_(col), whole_(whole_quads && col + 4 <= problem.n) {
    if (!whole_) return;
    alpha_ = alpha_of(problem.epilogue, group);
    if (problem.scaling == Scaling::kRowColumn) {
#pragma unroll
      for (int i = 0; i < 4; ++i) w_scale_[i] = *problem.w_scale.at<float>(group, col + i, 0);
    }
    if (problem.epilogue.bias.present()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_[i] = load_float(problem.epilogue.bias, group, 0, col + i);
    }
  }

  __device__ __forceinline__ void write(int64_t row, float4 sums) const {
    if (!whole_) {
#pragma unroll 1
      for (int64_t col = col_; col < min(col_ + 4, problem_.n); ++col) {
        finish_element(problem_, group_, row, col, sums.x);
        sums = {sums.y, sums.z, sums.w, 0};
      }
      return;
    }
    float values[] = {sums.x, sums.y, sums.z, sums.w};
    if (problem_.scaling == Scaling::kRowColumn) {
      const float x_scale = *problem_.x_scale.at<float>(group_, row, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = rounded_product(rounded_product(values[i], w_scale_[i]), x_scale);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = rounded_product(values[i], alpha_) + bias_[i];

    const Matrix& out = problem_.epilogue.out;
    const int64_t quad = (out.offset(group_, row, 0) + col_) >> 2;
    if (out.dtype == NG_FLOAT32) {
      static_cast<float4*>(out.data)[quad] = {values[0], values[1], values[2], values[3]};
    } else {
      const auto pack = [&](float low, float high) {
        return out.dtype == NG_BFLOAT16 ? bits_of(__floats2bfloat162_rn(low, high))
                                        : bits_of(__floats2half2_rn(low, high));
      };
      static_cast<uint2*>(out.data)[quad] = {pack(values[0], values[1]),
                                             pack(values[2], values[3])};
    }
  }

 private:
  template <class Pair>
  __device__ static uint32_t bits_of(Pair pair) {
    return reinterpret_cast<const uint32_t&>(pair);
  }

  const GemmProblem& problem_;
  int64_t group_;
  int64_t col_;
  bool whole_;
  float alpha_ = 1;
  float w_scale_[4] = {1, 1, 1, 1};
  float bias_[4] = {-0.0F, -0.0F, -0.0F, -0.0F};
};

}  // namespace ng::portable
