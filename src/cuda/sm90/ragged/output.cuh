// The ragged loop's way out: through shared memory to a warp that stores it.
//
// A warpgroup's upper buffer takes its first whole slab. The lower one takes its second, or its
// half of the columns of an odd slab.
#pragma once

#include "cuda/sm90/common/finisher.cuh"
#include "cuda/sm90/common/loaders.cuh"
#include "cuda/sm90/common/store.cuh"
#include "cuda/sm90/ragged/queue.cuh"

namespace ng::sm90::ragged {

inline constexpr int kBufferUsers = 5;  // The warps that meet at a buffer's barriers.

constexpr int buffer_of(bool lower, int warpgroup) { return 2 * int{lower} + warpgroup; }

constexpr int output_offset(bool lower, int warpgroup, int half, int row, int col) {
  return kUnitsAt + output_unit(lower, warpgroup, half) * kUnitBytes +
         static_cast<int>(swizzled_offset(row, 2 * col));
}

// With finishers, these guard all buffers of both blocks.
__device__ __forceinline__ BarrierPair tile_barriers(unsigned job, uint32_t base) {
  return ring_barriers<kTilePairAt, 1>(job, base);
}

// Run by each warp of the warpgroup.
template <bool kGated, ng_dtype kType, bool kLower, int kSums>
__device__ __forceinline__ void fill(int warp, const float (&sums)[kSums]) {
  // Beside finishers, there is no register to keep this in.
  const int lane = kGated ? ptx::fresh_thread_index() % 32 : lane_index();
  const int row = warp % 4 * kWarpRows + lane % 16;
  uint32_t start = shared_address(output_offset(kLower, warp / 4, 0, row, lane / 16 * 8));
  asm volatile("" : "+r"(start));  // Or each column's address would keep a register throughout.
  constexpr int kToSecondHalf =
      (output_unit(kLower, 0, 1) - output_unit(kLower, 0, 0)) * kUnitBytes;
  if (!kGated) ptx::bar_sync<kBufferUsers>(kOutputEmpty + buffer_of(kLower, warp / 4));
#pragma unroll
  for (int col = 0; col < 2 * kSums; col += 16) {
    stage_eight<kType>(along_row(64, start, col % 64) + col / 64 * kToSecondHalf, sums + col / 2);
  }
  if (!kGated) ptx::bar_arrive<kBufferUsers>(kOutputFull + buffer_of(kLower, warp / 4));
}

// No barrier is left half complete.
__device__ __forceinline__ void await_last_stores(int warp) {
  ptx::bar_sync<kBufferUsers>(kOutputEmpty + buffer_of(true, warp / 4));
  ptx::bar_sync<kBufferUsers>(kOutputEmpty + buffer_of(false, warp / 4));
}

// Starts to store one unit, whose corner is `token` and `col` in the tile.
__device__ __forceinline__ void store_unit(const Params& params, const Job& job, int offset,
                                           int token, int col) {
  const Matrix& out = params.problem.epilogue.out;
  const int rows = min(kSlab, job.tokens.count - token);
  const int boxed = rows / kOutputBoxRows * kOutputBoxRows;
  token += job.tokens.row;
  col += job.col;
  if (col >= params.n) return;
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int row = 0; row < boxed; row += kOutputBoxRows) {
      ptx::tma_store(params.out_map, {col, token + row, layer_of(out, job)},
                     shared_address(offset + row * 128));
    }
  }
  __syncwarp();
  // TMA clips at the tensor's edge but not at a group's.
  const int own_col = lane_index() % 8 * 8;
  if (boxed == rows || col + own_col >= params.n) return;
  uint16_t* corner = out.at<uint16_t>(job.tokens.group, token, 0) + (col + own_col);
  uint4 vectors[kOutputBoxRows / 4];
  const int first = boxed + lane_index() / 8;
#pragma unroll
  for (int i = 0; i < kOutputBoxRows / 4; ++i) {
    const int row = first + 4 * i;
    if (row < rows) vectors[i] = read_shared<uint4>(offset + swizzled_offset(row, 2 * own_col));
  }
#pragma unroll
  for (int i = 0; i < kOutputBoxRows / 4; ++i) {
    const int row = first + 4 * i;
    if (row < rows) *reinterpret_cast<uint4*>(corner + row * out.row_stride) = vectors[i];
  }
}

// Run by the storing warp.
__device__ __forceinline__ void store_jobs(const Params& params) {
#pragma unroll
  for (int buffer = 0; buffer < 4; ++buffer) ptx::bar_arrive<kBufferUsers>(kOutputEmpty + buffer);
  if (params.zeroes_rows) zero_rows_of_no_group(params.problem);
  unsigned returned = 0;
  for_each_job([&](const Job& job) {
    const int slabs = job.slabs();
    const int begin = slabs == 2 ? 2 : 0;
    const int end = slabs == 1 ? 2 : 4;
#pragma unroll 1
    for (int turn = begin; turn < end; ++turn) {
      const bool lower = turn < 2;
      const int warpgroup = turn % 2;
      const bool halved = lower && slabs % 2 == 1;
      const int slab = halved ? slabs - 1 : buffer_of(lower, warpgroup);
      ptx::bar_sync<kBufferUsers>(kOutputFull + buffer_of(lower, warpgroup));
      ptx::fence_proxy_async();  // Here, since it would hold up a consumer.
#pragma unroll 1
      for (int half = 0; half < (halved ? 1 : 2); ++half) {
        store_unit(params, job, output_offset(lower, warpgroup, half, 0, 0), slab * kSlab,
                   (halved ? warpgroup : half) * 64);
        __syncwarp();
      }
    }
    // With a short K, a wait for each unit would set the pace.
    if (ptx::elect_sync()) ptx::tma_store_wait_read();
    __syncwarp();
    if (slabs == kMaxSlabs) {
      ptx::mbarrier_arrive(shared_address(kReturnedBarrierAt));
      // Each phase must be waited for, and the loader skips those that it does not need.
      ptx::mbarrier_wait(shared_address(kReturnedBarrierAt), returned++ % 2);
    }
#pragma unroll 1
    for (int turn = begin; turn < end; ++turn) {
      ptx::bar_arrive<kBufferUsers>(kOutputEmpty + buffer_of(turn < 2, turn % 2));
    }
  });
}

}  // namespace ng::sm90::ragged
