// Each thread's share of the copies that fill a stage of the pipelined GEMM.
//
// Past the end of K the stage gets zeros. Rows past the tile's edge are left as they are, since
// they reach only sums that are never stored.
#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "cuda/portable/pipelined_layout.hpp"
#include "cuda/ptx/cp_async.cuh"

namespace ng::portable {

// A thread copies the same 16 bytes of every few rows.
template <int kBits, int kRows, int kSlabs, int kThreads>
class OperandLoader {
 public:
  __device__ __forceinline__ OperandLoader(const Matrix& matrix, int64_t group, int64_t row,
                                           int rows, int k)
      : source_(static_cast<const char*>(matrix.data) +
                matrix.offset(group, row + first_row(), 0) * kElementBytes +
                int64_t{k / 8} * kBits + chunk() * 16),
        pass_bytes_(matrix.row_stride * kElementBytes * kPassRows),
        rows_(rows - first_row()) {}

  // Copies the next stage's worth of K.
  __device__ __forceinline__ void copy(uint32_t target) {
    constexpr OperandLayout kLayout{kBits, kRows, kSlabs};
    const char* source = source_;
#pragma unroll
    for (int row = 0; row < kRows; row += kPassRows, source += pass_bytes_) {
      const int offset =
          kLayout.chunk_offset(first_row() + row % 8, chunk()) + row / 8 * 8 * kLayout.row_bytes();
      if (row < rows_) ptx::cp_async_16(target + offset, source);
    }
    source_ += 16 * kRowChunks;
  }

  // The same for a last stage with only `left` of K. A copy of any length takes twice the
  // instructions, so the others avoid it.
  __device__ __forceinline__ void copy_last(uint32_t target, int left) const {
    constexpr OperandLayout kLayout{kBits, kRows, kSlabs};
    constexpr int kChunkElements = 128 / kBits;
    const int bytes = min(max(left - chunk() * kChunkElements, 0), kChunkElements) * kBits / 8;
    const char* source = source_;
#pragma unroll 1
    for (int row = 0; row < rows_; row += kPassRows, source += pass_bytes_) {
      ptx::cp_async_16(target + kLayout.chunk_offset(first_row() + row, chunk()), source, bytes);
    }
  }

 private:
  static constexpr int kElementBytes = kBits == 16 ? 2 : 1;
  static constexpr int kRowChunks = OperandLayout{kBits, kRows, kSlabs}.row_chunks();
  static constexpr int kPassRows = kThreads / kRowChunks;
  static_assert(kThreads % kRowChunks == 0);

  __device__ static int first_row() { return threadIdx.x % kThreads / kRowChunks; }
  __device__ static int chunk() { return threadIdx.x % kRowChunks; }

  const char* source_;
  int64_t pass_bytes_;
  int rows_;
};

// Every format has the scales of a row's slab in one aligned word, ((k + offset) >> shift) steps
// along the row.
struct ScaleSteps {
  int bytes = 0;
  int shift = 0;
  int offset = 0;
};

// A thread copies the words of one row, for every few slabs.
template <int kRows, int kSlabs, int kThreads, bool kNvfp4>
class ScaleLoader {
 public:
  __device__ static int row() { return threadIdx.x % kRows; }

  // Null if nobody reads this row's words.
  __device__ explicit ScaleLoader(const void* first_word)
      : source_(static_cast<const char*>(first_word)) {}

  __device__ __forceinline__ void copy(uint32_t target, const ScaleSteps& steps, int k,
                                       int left) const {
#pragma unroll
    for (int first = 0; first < kSlabs; first += kThreads / kRows) {
      const int slab = first + threadIdx.x % kThreads / kRows;
      const int start = slab * kSlab;
      if (source_ == nullptr || slab >= kSlabs || start >= left) continue;
      // The padding after the last NVFP4 scale may be NaN.
      ptx::cp_async_4(target + 4 * (slab * kRows + row()),
                      source_ + int64_t{(k + start + steps.offset) >> steps.shift} * steps.bytes,
                      kNvfp4 ? min((left - start) >> 4, 4) : 4);
    }
  }

 private:
  static_assert(kThreads % kRows == 0);

  const char* source_;
};

}  // namespace ng::portable
