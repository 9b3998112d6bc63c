// The epilogue for four neighbouring columns of any number of rows.
#pragma once

#include <cstdint>

#include "cuda/common/epilogue.cuh"
#include "cuda/ptx/access.cuh"

namespace ng::portable {

// Whether every fourth element of the output starts one aligned store, with nothing else to load.
inline bool takes_whole_quads(const Epilogue& epilogue) {
  const Matrix& out = epilogue.out;
  return !epilogue.addend.present() && has_aligned_rows(out, 4 * element_bytes(out.dtype));
}

__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// It reads the columns' terms when it is made, so that a kernel can hide that behind a barrier.
class QuadWriter {
 public:
  // `n` is the output's width, which a swapped problem has as its m.
  __device__ __forceinline__ QuadWriter(const GemmProblem& problem, bool whole_quads, int64_t group,
                                        int64_t col, const int64_t& n)
      : problem_(problem), n_(n), group_(group), col_(col), whole_(whole_quads && col + 4 <= n) {
    alpha_ = alpha_of(problem.epilogue, group);
    if (!whole_) return;
    if (problem.w.format.scales_sum()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) w_scale_[i] = *problem.w.scales.at<float>(group, col + i, 0);
    }
    if (problem.epilogue.bias.present()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_[i] = load_float(problem.epilogue.bias, group, 0, col + i);
    }
  }

  // `sums` are a QuadFragment from row `first` on, of which `rows` exist.
  template <int kCount>
  __device__ __forceinline__ void write(int64_t first, int rows, float (&sums)[kCount]) const {
    if (!whole_) return write_elements(first, rows, sums);
    if (problem_.w.format.scales_sum()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int64_t row = first + min(QuadFragment::token(i), rows - 1);
        sums[i] = scaled(sums[i], w_scale_[i % 4], *problem_.x.scales.at<float>(group_, row, 0));
      }
    }
    apply_epilogue<QuadFragment>(problem_.epilogue, alpha_, sums, [&](int i) { return bias_[i]; });
    const ng_dtype type = problem_.epilogue.out.dtype;
    if (type == NG_BFLOAT16) return store<NG_BFLOAT16>(first, rows, sums);
    type == NG_FLOAT16 ? store<NG_FLOAT16>(first, rows, sums)
                       : store<NG_FLOAT32>(first, rows, sums);
  }

  __device__ __forceinline__ void write(int64_t row, float4 quad) const {
    float sums[] = {quad.x, quad.y, quad.z, quad.w};
    write(row, 1, sums);
  }

 private:
  // Unrolled, so it neither asks about the type nor branches at each row.
  template <ng_dtype kType, int kCount>
  __device__ __forceinline__ void store(int64_t first, int rows,
                                        const float (&sums)[kCount]) const {
    constexpr int kBytes = element_bytes(kType);
    const Matrix& out = problem_.epilogue.out;
    char* target = static_cast<char*>(out.data) + (out.offset(group_, first, 0) + col_) * kBytes;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int row = QuadFragment::token(i);
      if (i > 0) target += (row - QuadFragment::token(i - 4)) * kBytes * out.row_stride;
      const float4 quad{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      if constexpr (kType == NG_FLOAT32) {
        ptx::st_global_if(row < rows, target, quad);
      } else {
        ptx::st_global_if(row < rows, target, round_quad<kType>(quad));
      }
    }
  }

  // Rolled. Registers cannot be indexed, so each turn picks its row's sums out of all.
  template <int kCount>
  __device__ __forceinline__ void write_elements(int64_t first, int rows,
                                                 const float (&sums)[kCount]) const {
#pragma unroll 1
    for (int row = 0; row < rows; row += row % 4 < 3 ? 1 : 13) {
      float4 quad = {};
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        if (QuadFragment::token(i) == row) quad = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      }
#pragma unroll 1
      for (int64_t col = col_; col < min(col_ + 4, n_); ++col) {
        finish_element(problem_, group_, first + row, col, alpha_, quad.x);
        quad = {quad.y, quad.z, quad.w, 0};
      }
    }
  }

  const GemmProblem& problem_;
  const int64_t& n_;
  int64_t group_;
  int64_t col_;
  bool whole_;  // A quad is one store.
  float alpha_;
  float w_scale_[4] = {};
  float bias_[4] = {};
};

}  // namespace ng::portable
