// What the vector kernels share: where a thread works, and how its chunks become the result.
#pragma once

#include "core/divisor.hpp"
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/prefetch.cuh"

namespace ng::portable {

// With one token, each cache line of parameters is a miss, so these keep only what is read.
struct Rows {
  void* data;
  int64_t stride;

  explicit Rows(const Matrix& matrix) : data(matrix.data), stride(matrix.row_stride) {}

  template <class Element>
  __device__ Element* at(int row, int col) const {
    return static_cast<Element*>(data) + row * stride + col;
  }
};

struct VectorParams {
  Rows x;
  Rows out;
  Rows scale;
  int64_t scale_col_stride;
  int rows;
  int cols;
  Divisor tiles;  // Of a row.
  int turns;      // Of all CTAs together.
  int group_shift;
  bool pow2_scales;

  VectorParams(const PrologueProblem& problem, const Config& config)
      : x(problem.x),
        out(problem.out),
        scale(problem.scale),
        scale_col_stride(problem.scale.col_stride),
        rows(static_cast<int>(problem.rows)),
        cols(problem.cols),
        tiles(ceil_div(cols, kPrologueTile)),
        turns(needs_whole_rows(problem.is_norm(), problem.scaling)
                  ? rows
                  : ceil_div(rows * tiles.value(), config.values[kPrologueThreads] /
                                                       team_size(config.values[kPrologueChunks]))),
        group_shift(problem.group_shift),
        pow2_scales(problem.pow2_scales) {}

  cuda::Grid grid(const Config& config, const Launch& launch) const {
    return {cuda::blocks_for(turns, launch.target), config.values[kPrologueThreads]};
  }
};

// A thread's chunks. Chunk c starts `c * kStep` elements after the first, and may lie outside.
template <int kChunks>
struct Place {
  static constexpr int kStep = kPrologueTile / kChunks;

  int row;
  int col;
  int cols_left;

  __device__ bool has(int c) const { return c * kStep < cols_left; }

  // What lies outside reads as 0.
  template <ng_dtype kType>
  __device__ void load(Chunk<kType> (&chunks)[kChunks], const uint16_t* first,
                       int step = kStep) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (has(c)) chunks[c].load_whole(first + c * step);
    }
  }

  template <ng_dtype kType>
  __device__ void store(int c, const Chunk<kType>& chunk, const Rows& to) const {
    if (has(c)) chunk.store_whole(to.at<typename Chunk<kType>::Element>(row, col) + c * kStep);
  }
};

// Calls `body` with each of this thread's places, at least once. All threads of a CTA make equally
// many calls, so `body` may synchronise them, and with whole rows a barrier lies between the calls.
template <int kChunks, bool kWholeRows, class Body>
__device__ void for_each_place(const VectorParams& params, const Body& body) {
  constexpr unsigned kTeam = team_size(kChunks);
#pragma unroll 1
  for (unsigned turn = blockIdx.x;;) {
    int row = static_cast<int>(turn);
    int tile = static_cast<int>(threadIdx.x / kTeam);
    if constexpr (!kWholeRows) {
      const int index = static_cast<int>(turn * (blockDim.x / kTeam)) + tile;
      row = index / params.tiles;
      tile = index - row * params.tiles.value();
    }
    const int col = tile * kPrologueTile + static_cast<int>(threadIdx.x % kTeam) * kChunk;
    body(Place<kChunks>{row, col, kWholeRows || row < params.rows ? params.cols - col : 0});
    turn += gridDim.x;
    if (turn >= params.turns) break;
    if constexpr (kWholeRows) __syncthreads();
  }
}

// Made right after the PDL wait, so that a given scale arrives with the values.
template <Scaling kScaling>
class Writer {
 public:
  __device__ explicit Writer(const VectorParams& params) : params_(params) {
    if constexpr (kScaling == Scaling::kGiven) scale_ = *params.scale.at<float>(0, 0);
  }

  // The whole CTA calls it.
  template <ng_dtype kType, int kChunks>
  __device__ void write(const Place<kChunks>& place, const Chunk<kType> (&chunks)[kChunks]) {
    if constexpr (kScaling == Scaling::kRow) {
      find_scale(team_max(amax_of(chunks), static_cast<int>(blockDim.x)));
      if (threadIdx.x == 0) *params_.scale.at<float>(place.row, 0) = scale_;
    } else if constexpr (kScaling == Scaling::kGroup) {
      const int sharers = kChunks == 1 && params_.group_shift == 5 ? 4 : team_size(kChunks);
      find_scale(team_max(amax_of(chunks), sharers));
      if ((threadIdx.x & (sharers - 1)) == 0 && place.has(0)) {
        const int group = place.col >> params_.group_shift;
        params_.scale.at<float>(place.row, 0)[group * params_.scale_col_stride] = scale_;
      }
    }
    const Scaler scaler(scale_);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if constexpr (kScaling == Scaling::kNone) {
        place.store(c, chunks[c], params_.out);
      } else if constexpr (kScaling == Scaling::kGiven || kChunks == 1) {
        // For one chunk, this is quicker than a jump into cold code.
        place.store(c, encode_any(chunks[c], scaler), params_.out);
      } else {
        place.store(c, encode(chunks[c], scaler, NG_SCALE_AMAX, params_.pow2_scales), params_.out);
      }
    }
  }

 private:
  __device__ void find_scale(uint32_t amax) {
    scale_ = scale_from_amax(amax, NG_SCALE_AMAX, params_.pow2_scales);
  }

  const VectorParams& params_;
  float scale_ = 1;
};

// Calls `body.operator()<type, chunks, scaling>()`.
template <class Body>
Status with_variant(const PrologueProblem& problem, const Config& config, const Body& body) {
  const auto with_scaling = [&]<ng_dtype kType, int kChunks>() {
    switch (problem.scaling) {
      case Scaling::kGroup:
        return body.template operator()<kType, kChunks, Scaling::kGroup>();
      case Scaling::kRow:
        return body.template operator()<kType, kChunks, Scaling::kRow>();
      case Scaling::kGiven:
        return body.template operator()<kType, kChunks, Scaling::kGiven>();
      default:
        return body.template operator()<kType, kChunks, Scaling::kNone>();
    }
  };
  const auto with_chunks = [&]<ng_dtype kType>() {
    return config.values[kPrologueChunks] == 1 ? with_scaling.template operator()<kType, 1>()
                                               : with_scaling.template operator()<kType, 4>();
  };
  return problem.x.dtype == NG_FLOAT16 ? with_chunks.template operator()<NG_FLOAT16>()
                                       : with_chunks.template operator()<NG_BFLOAT16>();
}

}  // namespace ng::portable
