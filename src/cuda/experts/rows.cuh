// How the expert layer's steps walk over rows, and make them the input of a GEMM. A thread moves
// chunks of eight neighbouring elements.
#pragma once

#include "core/epilogue.hpp"
#include "cuda/common/block_scan.cuh"
#include "cuda/experts/steps.hpp"
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/predicated.cuh"

namespace ng::portable {

inline constexpr int kStepThreads = 128;
inline constexpr int kGroupTeam = kScaleBlock / kChunk;

// Of a thread's chunk, which may lie past the end of its row, or past the last row.
struct Spot {
  unsigned row;
  int col;
};

// Deals out chunks to `threads` in turn. Rows are padded to whole teams, so a team stays in one.
template <int kTeam>
class Walk {
 public:
  __host__ __device__ static unsigned width(int cols) {
    return round_up(ceil_div(cols, kChunk), kTeam);
  }

  __device__ Walk(unsigned first_row, int cols, unsigned thread, unsigned threads)
      : width_(width(cols)),
        row_(first_row + thread / width_),
        chunk_(thread % width_),
        row_step_(threads / width_),
        chunk_step_(threads % width_) {}

  // Over the whole grid.
  __device__ explicit Walk(int cols)
      : Walk(0, cols, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x) {}

  __device__ Spot next() {
    const Spot spot{row_, static_cast<int>(chunk_ * kChunk)};
    row_ += row_step_;
    chunk_ += chunk_step_;
    if (chunk_ >= width_) {
      chunk_ -= width_;
      ++row_;
    }
    return spot;
  }

  static cuda::Grid grid(int rows, int cols, const Target& target) {
    constexpr int kBlocksPerSm = 16;
    const int64_t blocks = ceil_div(int64_t{rows} * width(cols), kStepThreads);
    return {cuda::blocks_for(std::min<int64_t>(blocks, kBlocksPerSm * target.sms()), target),
            kStepThreads};
  }

 private:
  unsigned width_;
  unsigned row_;
  unsigned chunk_;
  unsigned row_step_;
  unsigned chunk_step_;
};

inline bool has_whole_chunks(const Matrix& matrix, int cols) {
  return cols % kChunk == 0 && has_aligned_rows(matrix, 16);
}

// Elements from `cols` on read as 0. `whole` is `has_whole_chunks`.
template <ng_dtype kType>
__device__ __forceinline__ Chunk<kType> load_chunk(const Matrix& matrix, Spot at, int cols,
                                                   bool whole) {
  Chunk<kType> chunk;
  const auto* from = matrix.at<typename Chunk<kType>::Element>(0, at.row, at.col);
#pragma unroll
  for (int i = 0; i < Chunk<kType>::kWords; i += 4) {
    ptx::ld_global_if(whole && at.col < cols, chunk.words + i, from + i * Chunk<kType>::kPerWord);
  }
  if (!whole) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (at.col + i < cols) chunk.insert(i, from[i * matrix.col_stride]);
    }
  }
  return chunk;
}

// A chunk of a GEMM's input.
template <Scaling kScaling>
class Converted {
 public:
  // `scale` is the row's. Under kGroup the scale is found here, and whole warps construct it.
  template <ng_dtype kType>
  __device__ Converted(const ExpertProduct& product, const Chunk<kType>& values, float scale)
      : product_(product), scale_(scale) {
    if constexpr (kScaling == Scaling::kNone) {
      const auto value = [&](int i) { return values.value(i); };
      if (product.codes.dtype == NG_BFLOAT16) {
        codes_ = make_chunk<NG_BFLOAT16>(value);
      } else {
        const auto halves = make_chunk<NG_FLOAT16>(value);
        memcpy(codes_.words, halves.words, sizeof halves.words);
      }
    } else if constexpr (kScaling == Scaling::kGiven) {
      codes_ = encode_any(values, Scaler(scale_));
    } else {
      if constexpr (kScaling == Scaling::kGroup) {
        const Chunk<kType> chunks[] = {values};
        const int sharers = product.group_shift == 5 ? kSmallBlock / kChunk : kGroupTeam;
        scale_ = product.found_scale(team_max(amax_of(chunks), sharers));
      }
      codes_ = encode(values, Scaler(scale_), NG_SCALE_AMAX, product.pow2_scales);
    }
  }

  // `col` is below K.
  __device__ void store(unsigned row, int col) const {
    const Matrix& to = product_.codes;
    codes_.store_whole(static_cast<typename Codes::Element*>(to.data) + row * to.row_stride + col);
    if constexpr (kScaling == Scaling::kGroup) {
      const int group = col >> product_.group_shift;
      if (col == group << product_.group_shift) *product_.scales.at<float>(0, row, group) = scale_;
    } else if constexpr (kScaling != Scaling::kNone) {
      if (col == 0) *product_.scales.at<float>(0, row, 0) = scale_;
    }
  }

 private:
  using Codes = Chunk<kScaling == Scaling::kNone ? NG_BFLOAT16 : NG_FLOAT8_E4M3>;

  const ExpertProduct& product_;
  Codes codes_;
  float scale_;
};

// A team, which is a warp or the whole CTA, quantises a row under one scale. It calls `load(col)`
// again for all but a thread's last chunk, and `store(converted, col)` once for each.
template <class Load, class Store>
__device__ __forceinline__ void quantize_row(const ExpertProduct& product, int team, Load load,
                                             Store store) {
  const int64_t step = team * kChunk;
  int64_t col = (team == 32 ? threadIdx.x % 32 : threadIdx.x) * kChunk;
  decltype(load(0)) chunks[1];
  uint32_t amax = 0;
#pragma unroll 1
  for (; col < product.k; col += step) {
    chunks[0] = load(static_cast<int>(col));
    amax = max(amax, amax_of(chunks));
  }
  const float scale = product.found_scale(team_max(amax, team));
#pragma unroll 1
  for (col -= step; col >= 0;) {
    store(Converted<Scaling::kRow>(product, chunks[0], scale), static_cast<int>(col));
    col -= step;
    if (col >= 0) chunks[0] = load(static_cast<int>(col));
  }
}

// Calls `body` with the scaling as a std::integral_constant.
template <class Body>
Status with_scaling(Scaling scaling, const Body& body) {
  using enum Scaling;
  if (scaling == kGroup) return body(std::integral_constant<Scaling, kGroup>{});
  if (scaling == kRow) return body(std::integral_constant<Scaling, kRow>{});
  if (scaling == kGiven) return body(std::integral_constant<Scaling, kGiven>{});
  return body(std::integral_constant<Scaling, kNone>{});
}

// Likewise with the layer's `inner_dtype`.
template <class Body>
Status with_inner_dtype(const ExpertsProblem& problem, const Body& body) {
  if (problem.inner_dtype == NG_FLOAT16)
    return body(std::integral_constant<ng_dtype, NG_FLOAT16>{});
  return body(std::integral_constant<ng_dtype, NG_BFLOAT16>{});
}

}  // namespace ng::portable
