// How the expert layer's steps walk over rows, and make them the input of a GEMM. A thread moves
// chunks of eight neighbouring elements.
#pragma once

#include <bit>

#include "core/epilogue.hpp"
#include "cuda/common/block_scan.cuh"
#include "cuda/experts/steps.hpp"
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/predicated.cuh"

namespace ng::portable {

inline constexpr int kStepThreads = 128;

// Of a thread's first chunk, which may lie past the end of its row, or past the last row.
struct Spot {
  unsigned row;
  int col;
};

// Deals out runs of kChunks to `threads` in turn. Rows are padded to whole spans of kSpan columns,
// so the threads of a span stay in one row.
template <int kSpan, int kChunks = 1>
class Walk {
 public:
  __host__ __device__ static unsigned width(int cols) {
    return ceil_div(cols, kSpan) * (kSpan / kRun);
  }

  __device__ Walk(unsigned first_row, int cols, unsigned thread, unsigned threads)
      : width_(width(cols)),
        row_(first_row + thread / width_),
        run_(thread % width_),
        row_step_(threads / width_),
        run_step_(threads % width_) {}

  // Over the whole grid.
  __device__ explicit Walk(int cols)
      : Walk(0, cols, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x) {}

  __device__ Spot next() {
    const Spot spot{row_, static_cast<int>(run_ * kRun)};
    row_ += row_step_;
    run_ += run_step_;
    if (run_ >= width_) {
      run_ -= width_;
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
  static constexpr int kRun = kChunks * kChunk;

  unsigned width_;
  unsigned row_;
  unsigned run_;
  unsigned row_step_;
  unsigned run_step_;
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

// A thread's one or two chunks of a GEMM's input, whose rows are padded to whole scale blocks.
template <Scaling kScaling, int kChunks>
class Converted {
 public:
  // From the first chunk to the second, such that each store fills whole sectors.
  static constexpr int kStep = kScaling == Scaling::kNone ? kScaleBlock / 2 : kChunk;

  // `scale` is the row's. Under kGroup the scale is found here, and whole warps construct it.
  template <ng_dtype kType>
  __device__ Converted(const ExpertProduct& product, const Chunk<kType> (&values)[kChunks], int col,
                       float scale)
      : codes_at_(static_cast<char*>(product.codes.data) + int64_t{col} * Codes::kBytes),
        codes_pitch_(static_cast<uint32_t>(product.codes.row_stride) * Codes::kBytes),
        scale_at_(static_cast<float*>(product.scales.data)),
        scale_pitch_(static_cast<uint32_t>(product.scales.row_stride)),
        scale_(scale),
        stores_scale_(kScaling != Scaling::kNone && col == 0) {
    if constexpr (kScaling == Scaling::kGroup) {
      const int width = product.group_shift == 5 ? kSmallBlock : kScaleBlock;
      scale_ = product.found_scale(team_max(amax_of(values), width / (kChunks * kChunk)));
      scale_at_ += (col >> product.group_shift) * product.scales.col_stride;
      stores_scale_ = (col & width - 1) == 0;
    }
    // Or the compiler would work them out again for each row.
    asm volatile("" : "+l"(codes_at_), "+l"(scale_at_), "+r"(codes_pitch_), "+r"(scale_pitch_));
    const Scaler scaler(scale_);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if constexpr (kScaling == Scaling::kNone) {
        codes_[c] = rounded(values[c], product.codes.dtype);
      } else if constexpr (kScaling == Scaling::kGiven) {
        codes_[c] = encode_any(values[c], scaler);
      } else {
        codes_[c] = encode(values[c], scaler, NG_SCALE_AMAX, product.pow2_scales);
      }
    }
  }

  // Only for a column below K.
  __device__ void store(uint32_t row) const {
    char* to = codes_at_ + uint64_t{row} * codes_pitch_;
    __builtin_assume(__isGlobal(to));
    if constexpr (kChunks == 2 && kScaling != Scaling::kNone) {
      *reinterpret_cast<uint4*>(to) = {codes_[0].words[0], codes_[0].words[1], codes_[1].words[0],
                                       codes_[1].words[1]};
    } else {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) codes_[c].store_whole(to + c * kStep * Codes::kBytes);
    }
    if (stores_scale_) __stwb(scale_at_ + uint64_t{row} * scale_pitch_, scale_);
  }

 private:
  using Codes = Chunk<kScaling == Scaling::kNone ? NG_BFLOAT16 : NG_FLOAT8_E4M3>;

  // The bits of either 16-bit type.
  template <ng_dtype kType>
  __device__ static Codes rounded(const Chunk<kType>& values, ng_dtype dtype) {
    const auto value = [&](int i) { return values.value(i); };
    if constexpr (kType != NG_FLOAT32) {
      if (dtype == kType) return std::bit_cast<Codes>(values);
    }
    return dtype == NG_BFLOAT16 ? make_chunk<NG_BFLOAT16>(value)
                                : std::bit_cast<Codes>(make_chunk<NG_FLOAT16>(value));
  }

  Codes codes_[kChunks];
  char* codes_at_;
  uint32_t codes_pitch_;
  float* scale_at_;
  uint32_t scale_pitch_;
  float scale_;
  bool stores_scale_;
};

// A team, which is a warp or the whole CTA, quantises a row under one scale. It calls `load(col)`
// again for all but a thread's last chunk, and `store(converted)` once for each.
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
    store(Converted<Scaling::kRow, 1>(product, chunks, static_cast<int>(col), scale));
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
