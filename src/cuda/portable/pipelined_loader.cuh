// Each thread's share of the copies that fill the stages of the pipelined GEMM.
//
// Past the end of K a stage gets zeros. Rows past the tile's edge are left as they are, since they
// reach only sums that are never stored.
#pragma once

#include <cstdint>

#include "core/four_bit.hpp"
#include "cuda/portable/pipelined_params.cuh"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace ng::portable {

// The block scale of an FP8 product that has none.
static __device__ const float kUnitScale = 1;

// A thread copies the same 16 bytes of every few rows.
template <OperandLayout kLayout, int kThreads, bool kInStages = false>
class OperandLoader {
 public:
  static constexpr int kPassRows = kThreads / kLayout.row_chunks();
  static_assert(kThreads % kLayout.row_chunks() == 0);
  static_assert(kLayout.rows % kPassRows == 0);

  OperandLoader() = default;
  __device__ __forceinline__ OperandLoader(const Matrix& matrix, int64_t group, int64_t row,
                                           int64_t k, unsigned thread)
      : source_(static_cast<const char*>(matrix.data) +
                matrix.offset(group, row + source_row(place(thread).row), 0) * kElementBytes +
                (k >> 3) * kLayout.bits + place(thread).byte) {}

  // With kWhole, the tile's `rows` are all that it can have.
  template <bool kWhole>
  __device__ __forceinline__ void copy(const Matrix& matrix, uint32_t target, unsigned thread,
                                       int rows) const {
    const Place own = place(thread);
    const char* source = source_;
#pragma unroll
    for (int first = 0; first < kLayout.rows; first += kPassRows) {
      const int row = source_row(first);
      if (first > 0) source += (row - source_row(first - kPassRows)) * pitch(matrix);
      const uint32_t to = address_of(kLayout, target, own, {first, 0});
      if (kWhole || row < rows - source_row(own.row)) ptx::cp_async_16(to, source);
    }
  }

  // The same for a last stage with only `left` of K. A copy of any length takes twice the
  // instructions, so the others avoid it.
  __device__ __forceinline__ void copy_last(const Matrix& matrix, uint32_t target, unsigned thread,
                                            int rows, int left) const {
    const Place own = place(thread);
    const int bytes = min(max(left * kLayout.bits / 8 - own.byte, 0), 16);
#pragma unroll 1
    for (int first = 0; first < kLayout.rows; first += kPassRows) {
      const int row = source_row(first);
      if (row >= rows - source_row(own.row)) continue;
      ptx::cp_async_16(target + kLayout.offset({first + own.row, own.byte}),
                       source_ + row * pitch(matrix), bytes);
    }
  }

  __device__ __forceinline__ void advance(int64_t stages) { source_ += stages * kRowBytes; }

 private:
  __device__ static int64_t pitch(const Matrix& matrix) {
    return kInStages ? kRowBytes : matrix.row_stride * kElementBytes;
  }

  static constexpr int kElementBytes = kLayout.bits == 16 ? 2 : 1;
  static constexpr int kRowBytes = kLayout.row_bytes();

  __device__ static Place place(unsigned thread) {
    const unsigned byte = thread * 16;
    return {static_cast<int>(byte / kRowBytes), static_cast<int>(byte % kRowBytes)};
  }

  __device__ static int source_row(int row) { return kLayout.source_row(row); }

  const char* source_ = nullptr;
};

// Walks a job's K, a stage at a time.
template <Variant kVariant>
class StageLoader {
 public:
  StageLoader() = default;

  // It starts `skipped` stages into the job.
  __device__ __forceinline__ StageLoader(const LoopParams& params, const Job& job, int skipped)
      : k_(job.begin + skipped * kDepth), left_(job.depth - skipped * kDepth) {
    const GemmProblem& problem = params.problem;
    const OutputTile& tile = job.tile;
    const int thread = thread_index<false>();
    w_ = W(problem.w.codes, tile.group, tile.col, k_, thread);
    x_ = X(problem.x.codes, tile.group, tile.row, k_ * x_stride(params), thread);

    const auto block_scales = [&](const Matrix& scales, int64_t row) -> const void* {
      return problem.w.format.scale_cols == kScaleBlock ? scales.at<float>(tile.group, row, 0)
                                                        : &kUnitScale;
    };
    const int64_t w_row = tile.col + min(thread, tile.cols - 1);
    const auto first_word = [&](const Matrix& bytes) {
      return scale_address(bytes, problem.w.scale_layout, tile.group, w_row, 0);
    };
    if constexpr (kVariant.nvfp4()) w_words_ = first_word(problem.w.scales);
    if constexpr (kVariant.blocks()) {
      w_words_ = first_word(as_bytes(problem.w.scales));
      zero_point_words_ = first_word(problem.w.zero_points);
      x_words_ = problem.x.scales.at<float>(tile.group, tile.row + min(thread, tile.rows - 1), 0);
    }
    if constexpr (kVariant.fp8()) {
      w_words_ = block_scales(problem.w.scales, problem.w.scale_row_in<kScaleBlock>(w_row));
      const int64_t x_row = tile.row + min(thread, tile.rows - 1);
      x_words_ =
          block_scales(problem.x.scales,
                       kVariant.swapped ? (x_row + problem.x.row_offset) / kScaleBlock : x_row);
    }
  }

  __device__ bool has_more() const { return left_ > 0; }

  // The stages left that have their full depth.
  __device__ int deep_stages() const { return max(left_, 0) / kDepth; }

  // Starts the copies of the job's next stage. kPlain promises a whole one, without `any_scales`.
  template <bool kPlain>
  __device__ __forceinline__ void copy(const LoopParams& params, const OutputTile& tile,
                                       uint32_t stage) const {
    const GemmProblem& problem = params.problem;
    const int thread = thread_index<kPlain>();
    if (kPlain || left_ >= kDepth) {
      w_.template copy<kPlain>(problem.w.codes, stage, thread, tile.cols);
      x_.template copy<kPlain>(problem.x.codes, stage + kVariant.x_start(), thread, tile.rows);
    } else {
      w_.copy_last(problem.w.codes, stage, thread, tile.cols, left_);
      x_.copy_last(problem.x.codes, stage + kVariant.x_start(), thread, tile.rows, left_);
    }

    const uint32_t target = ptx::opaque(stage + 4 * thread);
    const auto word = [](const void* first, uint32_t index, const ScaleSteps& steps) {
      return static_cast<const char*>(first) + uint64_t{index} * steps.bytes;
    };
    const auto copy_w_word = [&](int slab, uint32_t index, int bytes) {
      ptx::cp_async_4(target + kVariant.w_scale_start() + 4 * slab * kRows,
                      word(w_words_, index, params.w_steps), bytes);
    };
    if constexpr (kVariant.nvfp4()) {
#pragma unroll
      for (int slab = 0; slab < kVariant.slabs() && thread < kRows; ++slab) {
        // The padding after the last scale may be NaN.
        const int bytes = kPlain ? 4 : min(max((left_ - slab * kSlab) >> 4, 0), 4);
        copy_w_word(slab, k_ / kSlab + slab, bytes);
      }
    }
    if constexpr (kVariant.blocks()) {
      // Each slab gets the word of its first block, as far as the row has it.
      const decode::Groups& groups = params.groups;
      const auto bytes_from = [&](int index, int size) {
        return min(max((groups.count << size) - 4 * index, 0), 4);
      };
      const int first = static_cast<int>(k_ / kSmallBlock);
#pragma unroll
      for (int slab = 0; slab < kVariant.slabs() && thread < kRows; ++slab) {
        const int index = groups.word_of(first + slab * kSlabBlocks, groups.scale_size);
        copy_w_word(slab, index, bytes_from(index, groups.scale_size));
      }
      if constexpr (kVariant.scales_tokens()) {
        if (thread < (kPlain ? kTokens : tile.rows)) {
          ptx::cp_async_4(target + kVariant.x_scale_start(),
                          word(x_words_, k_ / kScaleBlock, params.x_steps));
        }
      } else if (groups.has_zero_points() && thread < kRows) {
        const int index = groups.word_of(first, 0);
        ptx::cp_async_4(target + kVariant.zero_point_start(),
                        word(zero_point_words_, index, params.w_steps), bytes_from(index, 0));
      }
    }
    if constexpr (kVariant.fp8()) {
      const bool any = !kPlain && !kVariant.swapped && params.any_scales;
#pragma unroll
      for (int slab = 0; slab < kVariant.slabs(); ++slab) {
        if (!any || thread >= kRows || left_ <= slab * kSlab) continue;
        copy_w_word(slab, (k_ + slab * kSlab + problem.w.k_offset) >> params.w_steps.shift, 4);
      }
      // Lanes that copy the same word would do so one after another.
      if (!any && (kVariant.swapped || thread % 32 == 0)) copy_w_word(0, k_ / kScaleBlock, 4);
      const bool has_token = thread < (kPlain ? kTokens : tile.rows);
      if (has_token && (!kVariant.swapped || thread % kScaleRun == 0)) {
        const uint32_t index = kPlain ? k_ / kScaleBlock : k_ >> params.x_steps.shift;
        ptx::cp_async_4(target + kVariant.x_scale_start(), word(x_words_, index, params.x_steps));
      }
    }
  }

  __device__ __forceinline__ void advance(const LoopParams& params, int stages) {
    w_.advance(stages);
    x_.advance(stages * x_stride(params));
    k_ += stages * kDepth;
    left_ -= stages * kDepth;
  }

 private:
  static constexpr int kDepth = kVariant.depth();
  static constexpr int kTokens = kVariant.tokens;
  static constexpr int kRows = kVariant.rows;
  static constexpr int kThreads = 32 * kVariant.team_warps();
  static_assert(kVariant.tokens <= kThreads, "a thread copies the scales of one token");

  using W = OperandLoader<kVariant.w(), kThreads>;
  using X = OperandLoader<kVariant.x(), kThreads, kVariant.x_in_stages()>;

  // The FP8 tile loops have registers only for what their plain copies derive from this.
  template <bool kPlain>
  __device__ static int thread_index() {
    return (kPlain || kVariant.streams() || !kVariant.fp8() ? threadIdx.x
                                                            : ptx::fresh_thread_index()) %
           kThreads;
  }

  __device__ static int64_t x_stride(const LoopParams& params) {
    return kVariant.x_in_stages() ? params.problem.m : 1;
  }

  uint32_t k_ = 0;
  int left_ = 0;
  W w_;
  X x_;
  // The first words of scales of this thread's rows.
  const void* w_words_ = nullptr;
  const void* x_words_ = nullptr;
  const void* zero_point_words_ = nullptr;
};

}  // namespace ng::portable
