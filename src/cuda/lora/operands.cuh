// Brings operands of any layout into shared memory, for the LoRA shrink and expand. Each has
// quicker loads of its own for the usual layout. These read the thread's number anew, or their
// set-up would hold registers throughout that path.
//
// A row is copied in chunks of 16 bytes, and filled with zeros from `width` to the end of an mma
// step: what lies past a rank may be NaN. Absent rows are left as they are, since each reaches only
// outputs that are not stored. Aligned rows are copied asynchronously, and the caller commits them.
#pragma once

#include "cuda/lora/kernels.hpp"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace ng::portable::lora {

using ptx::address_of;

enum class Access : uint8_t {
  kChunks,
  kTransposedChunks,  // The weights' rows are the dimension with stride 1.
  kElements,
};

inline Access access_to_weights(const LoraProblem& problem) {
  Matrix weights = problem.weights;
  if (is_aligned_by(weights, kChunk, problem.head_stride)) return Access::kChunks;
  std::swap(weights.row_stride, weights.col_stride);
  return is_aligned_by(weights, kChunk, problem.head_stride) && problem.columns % kChunk == 0
             ? Access::kTransposedChunks
             : Access::kElements;
}

// A `target` below is an offset into this.
extern __shared__ __align__(128) char shared[];

__device__ __forceinline__ int chunks_of(int width) {
  return static_cast<unsigned>(width + kStep - 1) / kStep * 2;
}

// The least shift by which 1 reaches `count`.
__device__ __forceinline__ int shift_to(int count) { return 32 - __clz(count - 1); }

__device__ __forceinline__ void copy_chunk(char* target, const uint16_t* row, int chunk,
                                           int width) {
  const int bytes = max(0, min(16, 2 * width - 16 * chunk));
  ptx::cp_async_16(address_of(target + 16 * chunk), row + (bytes > 0 ? kChunk * chunk : 0), bytes);
}

// Eight threads copy a row, in chunks or in pairs of elements.
__device__ __forceinline__ void load_row(char* line, const uint16_t* row, int64_t stride,
                                         bool whole_chunks, int width) {
  if (whole_chunks) {
#pragma unroll 1
    for (int chunk = ptx::fresh_thread_index() % 8; chunk < chunks_of(width); chunk += 8) {
      copy_chunk(line, row, chunk, width);
    }
    return;
  }
#pragma unroll 1
  for (int k = ptx::fresh_thread_index() % 8 * 2; k < chunks_of(width) * kChunk; k += 2 * kStep) {
    uint32_t values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int each = k + i / 2 * kStep + i % 2;
      values[i] = each < width ? row[each * stride] : 0;
    }
    auto* const words = reinterpret_cast<uint32_t*>(line + 2 * k);
    words[0] = values[0] | values[1] << 16;
    if (k + kStep < chunks_of(width) * kChunk) words[kStep / 2] = values[2] | values[3] << 16;
  }
}

// Rows of `x` or `out`, from element `first` on. Eight threads share one.
__device__ __forceinline__ void load_rows(int target, int pitch, const uint16_t* const* starts,
                                          int first, int64_t stride, bool whole_chunks, int rows,
                                          int width) {
#pragma unroll 1
  for (int row = ptx::fresh_thread_index() / 8; row < rows; row += kThreads / 8) {
    if (starts[row] == nullptr) continue;
    load_row(shared + target + row * pitch, starts[row] + first * stride, stride, whole_chunks,
             width);
  }
}

// Row i of the weights goes to `target + i * pitch + i / 8 * skew`.
struct WeightTile {
  int target;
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

// A piece is two columns of eight rows: two loads, and a word for each row.
template <int kInFlight>
__device__ __forceinline__ void transpose_weights(const WeightTile& tile) {
  const int shift = shift_to((tile.rows + kChunk - 1) / kChunk);
  const int pieces = chunks_of(tile.width) * 4 << shift;
  const auto row_of = [&](int piece) { return (piece >> 3 & ((1 << shift) - 1)) * kChunk; };
  const auto k_of = [&](int piece) { return (piece >> 3 >> shift) * kStep + (piece & 7) * 2; };
#pragma unroll 1
  for (int first = ptx::fresh_thread_index(); first < pieces; first += kInFlight * kThreads) {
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
      char* const place = shared + tile.target + tile.offset_of(row_of(piece)) + 2 * k_of(piece);
#pragma unroll
      for (int row = 0; row < kChunk; ++row) {
        *reinterpret_cast<uint32_t*>(place + row * tile.pitch) =
            __byte_perm(words[0][row / 2], words[1][row / 2], row % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }
}

// A thread has `kInFlight` pieces of transposed weights in its registers at once.
template <int kInFlight = 2>
__device__ __forceinline__ void load_weights(const WeightTile& tile, Access access) {
  if (access == Access::kTransposedChunks) {
    transpose_weights<kInFlight>(tile);
    return;
  }
#pragma unroll 1
  for (int row = ptx::fresh_thread_index() / 8; row < tile.rows; row += kThreads / 8) {
    load_row(shared + tile.target + tile.offset_of(row), tile.data + row * tile.row_stride,
             tile.col_stride, access == Access::kChunks, tile.width);
  }
}

}  // namespace ng::portable::lora
