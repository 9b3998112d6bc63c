// Brings the operands of the LoRA shrink and expand into shared memory, and multiplies them.
//
// A row is copied in chunks of 16 bytes, and filled with zeros from `width` to the end of an mma
// step: what lies past a rank may be NaN. Absent rows are left as they are, since each reaches only
// outputs that are not stored. Aligned rows are copied asynchronously, and the caller commits them.
#pragma once

#include "cuda/portable/lora_kernels.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"

namespace ng::portable::lora {

enum class Access : uint8_t {
  kChunks,
  kTransposedChunks,  // The weights' rows are the dimension with stride 1.
  kElements,
};

inline bool has_whole_chunks(const Matrix& matrix, int64_t head_stride = 0) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, 16) &&
         (matrix.group_stride | matrix.row_stride | head_stride) % kChunk == 0;
}

inline Access access_to_weights(const LoraProblem& problem) {
  Matrix weights = problem.weights;
  if (has_whole_chunks(weights, problem.head_stride)) return Access::kChunks;
  std::swap(weights.row_stride, weights.col_stride);
  return has_whole_chunks(weights, problem.head_stride) && problem.columns % kChunk == 0
             ? Access::kTransposedChunks
             : Access::kElements;
}

__device__ __forceinline__ int chunks_of(int width) {
  return static_cast<unsigned>(width + kStep - 1) / kStep * 2;
}

// The least shift by which 1 reaches `count`.
__device__ __forceinline__ int shift_to(int count) { return 32 - __clz(count - 1); }

__device__ __forceinline__ int bytes_in_chunk(int chunk, int width) {
  return max(0, min(16, 2 * width - 16 * chunk));
}

__device__ __forceinline__ void gather_chunk(char* target, const uint16_t* row, int64_t stride,
                                             int chunk, int width) {
  uint32_t values[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const int k = chunk * kChunk + i;
    values[i] = k < width ? row[k * stride] : 0;
  }
  *reinterpret_cast<uint4*>(target + 16 * chunk) = {
      values[0] | values[1] << 16, values[2] | values[3] << 16, values[4] | values[5] << 16,
      values[6] | values[7] << 16};
}

// The rare paths are not inlined: their set-up would be hoisted in front of every block's first
// load.
__device__ __noinline__ inline void gather_row(char* line, const uint16_t* row, int64_t stride,
                                               int width) {
#pragma unroll 1
  for (int chunk = threadIdx.x % 8; chunk < chunks_of(width); chunk += 8) {
    gather_chunk(line, row, stride, chunk, width);
  }
}

// Rows of `x` or `out`, which start at `data` plus their offset. Eight threads share one.
__device__ __forceinline__ void load_rows(char* target, int pitch, const uint16_t* data,
                                          const int64_t* offsets, int64_t stride, bool whole_chunks,
                                          int rows, int width) {
#pragma unroll 1
  for (int row = threadIdx.x / 8; row < rows; row += kThreads / 8) {
    const int64_t offset = offsets[row];
    if (offset < 0) continue;
    char* const line = target + row * pitch;
    const uint16_t* const source = data + offset;
    if (!whole_chunks) {
      gather_row(line, source, stride, width);
      continue;
    }
    unsigned chunk = threadIdx.x % 8;
#pragma unroll 1
    for (; chunk < static_cast<unsigned>(width) / kChunk; chunk += 8) {
      ptx::cp_async_16(line + 16 * chunk, source + kChunk * chunk);
    }
    if (chunk < static_cast<unsigned>(chunks_of(width))) {
      const int bytes = bytes_in_chunk(chunk, width);
      ptx::cp_async_16(line + 16 * chunk, source + (bytes > 0 ? kChunk * chunk : 0), bytes);
    }
  }
}

// Row i of the weights goes to `target + i * pitch + i / 8 * skew`.
struct WeightTile {
  char* target;
  int pitch;
  int skew;
  const uint16_t* data;
  int64_t row_stride;
  int64_t col_stride;
  int rows;
  int width;

  __device__ __forceinline__ int offset_of(unsigned row) const {
    return row * pitch + row / 8 * skew;
  }
};

// Up to 16 threads share a row, so a thread's rows are a multiple of 8 apart.
__device__ __forceinline__ void copy_weights(const WeightTile& tile) {
  const int chunks = chunks_of(tile.width);
  const int shift = min(shift_to(chunks), 4);
  const int first = threadIdx.x >> shift;
  const int step = kThreads >> shift;
  const int64_t source_step = step * tile.row_stride;
  const int place_step = tile.offset_of(step);
#pragma unroll 1
  for (int chunk = threadIdx.x & ((1 << shift) - 1); chunk < chunks; chunk += 1 << shift) {
    const auto copy_column = [&](int bytes) {
      const uint16_t* source =
          tile.data + first * tile.row_stride + (bytes > 0 ? kChunk * chunk : 0);
      char* place = tile.target + tile.offset_of(first) + 16 * chunk;
#pragma unroll 1
      for (int row = first; row < tile.rows;
           row += step, source += source_step, place += place_step) {
        ptx::cp_async_16(place, source, bytes);
      }
    };
    // A size that is known when compiling takes half the instructions.
    if (kChunk * (chunk + 1) <= tile.width) {
      copy_column(16);
    } else {
      copy_column(bytes_in_chunk(chunk, tile.width));
    }
  }
}

// A piece is two columns of eight rows: two loads, and a word for each row.
__device__ __noinline__ inline void transpose_weights(const WeightTile tile) {
  constexpr int kInFlight = 2;
  const int shift = shift_to((tile.rows + kChunk - 1) / kChunk);
  const int pieces = chunks_of(tile.width) * 4 << shift;
  const auto row_of = [&](int piece) { return (piece >> 3 & ((1 << shift) - 1)) * kChunk; };
  const auto k_of = [&](int piece) { return (piece >> 3 >> shift) * kStep + (piece & 7) * 2; };
#pragma unroll 1
  for (int first = threadIdx.x; first < pieces; first += kInFlight * kThreads) {
    uint4 loaded[kInFlight][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const int piece = first + i / 2 * kThreads;
      const int k = k_of(piece) + i % 2;
      if (row_of(piece) >= tile.rows || k >= tile.width) continue;
      loaded[i / 2][i % 2] =
          *reinterpret_cast<const uint4*>(tile.data + k * tile.col_stride + row_of(piece));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int piece = first + i * kThreads;
      if (piece >= pieces || row_of(piece) >= tile.rows) continue;
      const auto& [even, odd] = loaded[i];
      const uint32_t words[2][4] = {{even.x, even.y, even.z, even.w}, {odd.x, odd.y, odd.z, odd.w}};
      char* const place = tile.target + tile.offset_of(row_of(piece)) + 2 * k_of(piece);
#pragma unroll
      for (int row = 0; row < kChunk; ++row) {
        *reinterpret_cast<uint32_t*>(place + row * tile.pitch) =
            __byte_perm(words[0][row / 2], words[1][row / 2], row % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }
}

__device__ __noinline__ inline void gather_weights(const WeightTile tile) {
  const int chunks = chunks_of(tile.width);
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.rows * chunks; i += kThreads) {
    const int row = i / chunks;
    gather_chunk(tile.target + tile.offset_of(row), tile.data + row * tile.row_stride,
                 tile.col_stride, i % chunks, tile.width);
  }
}

__device__ __forceinline__ void load_weights(const WeightTile& tile, Access access) {
  if (access == Access::kChunks) {
    copy_weights(tile);
  } else if (access == Access::kTransposedChunks) {
    transpose_weights(tile);
  } else {
    gather_weights(tile);
  }
}

template <ng_dtype kDtype>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (kDtype == NG_BFLOAT16) {
    ptx::mma_m16n8k16_bf16(d, a, b0, b1);
  } else {
    ptx::mma_m16n8k16_f16(d, a, b0, b1);
  }
}

}  // namespace ng::portable::lora
