// The epilogue for four neighbouring columns of any number of rows.
#pragma once

#include <cstdint>

#include "cuda/common/epilogue.cuh"
#include "cuda/ptx/access.cuh"

namespace ng::portable {

// Whether every fourth element of the output starts one aligned store, with nothing else to load.
inline bool takes_whole_quads(const Epilogue& epilogue) {
  const Matrix& out = epilogue.out;
  return !epilogue.addend.present() && out.col_stride == 1 && out.row_stride % 4 == 0 &&
         out.group_stride % 4 == 0 && is_aligned(out.data, 4 * element_bytes(out.dtype));
}

__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// It gives the bits of `finish_element`: an absent step multiplies by 1 or adds -0.
class QuadWriter {
 public:
  __device__ __forceinline__ QuadWriter(const GemmProblem& problem, bool whole_quads, int64_t group,
                                        int64_t col)
      : QuadWriter(problem, whole_quads, group, col, problem.n) {}

  // For an output of `n` columns, whatever the problem says.
  __device__ __forceinline__ QuadWriter(const GemmProblem& problem, bool whole_quads, int64_t group,
                                        int64_t col, const int64_t& n)
      : problem_(problem), n_(n), group_(group), col_(col), whole_(whole_quads && col + 4 <= n) {
    if (!whole_) return;
    alpha_ = alpha_of(problem.epilogue, group);
    if (problem.w.format.scales_sum()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) w_scale_[i] = *problem.w.scales.at<float>(group, col + i, 0);
    }
    if (problem.epilogue.bias.present()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_[i] = load_float(problem.epilogue.bias, group, 0, col + i);
    }
  }

  // Whether a quad is one store. Otherwise only `write` and `write_elements` may be called.
  __device__ bool whole() const { return whole_; }

  __device__ __forceinline__ void write(int64_t row, float4 sums) const {
    if (!whole_) return write_elements(row, sums);
    if (problem_.w.format.scales_sum()) sums = scaled(row, sums);
    const ng_dtype dtype = problem_.epilogue.out.dtype;
    store(dtype, address_of(dtype, row), finished(sums), true);
  }

  __device__ __forceinline__ void write_elements(int64_t row, float4 sums) const {
#pragma unroll 1
    for (int64_t col = col_; col < min(col_ + 4, n_); ++col) {
      finish_element(problem_, group_, row, col, sums.x);
      sums = {sums.y, sums.z, sums.w, 0};
    }
  }

  // For unrolled code, which should neither ask about the format nor branch at each row.
  // `each(use)` calls `use(i, sums)` with a reference to the sums of row `first + i`. The first
  // `rows` exist.
  template <class Each>
  __device__ __forceinline__ void write_all(int64_t first, int rows, Each each) const {
    if (problem_.w.format.scales_sum()) {
      each([&](int i, float4& sums) { sums = scaled(first + min(i, rows - 1), sums); });
    }
    if (alpha_ != 1 || problem_.epilogue.bias.present()) {
      each([&](int, float4& sums) { sums = finished(sums); });
    }
    const Matrix& out = problem_.epilogue.out;
    const auto store_all = [&](ng_dtype dtype) {
      char* target = address_of(dtype, first);
      int row = 0;
      each([&](int i, float4 sums) {
        target += (i - row) * element_bytes(dtype) * out.row_stride;
        row = i;
        store(dtype, target, sums, i < rows);
      });
    };
    if (out.dtype == NG_BFLOAT16) return store_all(NG_BFLOAT16);
    out.dtype == NG_FLOAT16 ? store_all(NG_FLOAT16) : store_all(NG_FLOAT32);
  }

 private:
  __device__ char* address_of(ng_dtype dtype, int64_t row) const {
    const Matrix& out = problem_.epilogue.out;
    return static_cast<char*>(out.data) +
           (out.offset(group_, row, 0) + col_) * (dtype == NG_FLOAT32 ? 4 : 2);
  }

  __device__ __forceinline__ float4 scaled(int64_t row, float4 sums) const {
    const float x_scale = *problem_.x.scales.at<float>(group_, row, 0);
    float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = rounded_product(rounded_product(values[i], w_scale_[i]), x_scale);
    }
    return {values[0], values[1], values[2], values[3]};
  }

  __device__ __forceinline__ float4 finished(float4 sums) const {
    float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = rounded_product(values[i], alpha_) + bias_[i];
    return {values[0], values[1], values[2], values[3]};
  }

  __device__ static __forceinline__ void store(ng_dtype dtype, void* target, float4 quad,
                                               bool wanted) {
    if (dtype == NG_FLOAT32) {
      ptx::st_global_if(wanted, target, quad);
    } else {
      const auto pack = [&](float low, float high) {
        return dtype == NG_BFLOAT16 ? bits_of(__floats2bfloat162_rn(low, high))
                                    : bits_of(__floats2half2_rn(low, high));
      };
      ptx::st_global_if(wanted, target, uint2{pack(quad.x, quad.y), pack(quad.z, quad.w)});
    }
  }

  template <class Pair>
  __device__ static uint32_t bits_of(Pair pair) {
    return reinterpret_cast<const uint32_t&>(pair);
  }

  const GemmProblem& problem_;
  const int64_t& n_;
  int64_t group_;
  int64_t col_;
  bool whole_;
  float alpha_ = 1;
  float w_scale_[4] = {1, 1, 1, 1};
  float bias_[4] = {-0.0F, -0.0F, -0.0F, -0.0F};
};

}  // namespace ng::portable
