// The LoRA embedding look-up. Each element is in a sector of its own, so each gets a thread.
//
// Nothing is shared between tokens, so a block takes fixed positions and not one adapter's. It can
// then fetch their ids while it searches the segments for their slots.
//
// A block first clears its part of the output. If a permutation may lead it into the parts of other
// blocks, a kernel of its own does that for all.
#include <bit>

#include "cuda/launch.cuh"
#include "cuda/lora/kernels.hpp"
#include "cuda/ptx/grid.cuh"

namespace ng::portable::lora {
namespace {

struct Params {
  int rows;           // The positions of an item.
  int columns_shift;  // It has 2 to this power of columns.
  bool clears;
  Divisor strips;
  int items;
  LoraProblem problem;
};

struct alignas(16) Position {
  int token;  // -1 if there is none.
  int id;
  int slot;  // -1 if no segment holds the position.
};

__global__ __launch_bounds__(kThreads) void clear_kernel(const Matrix out, int tokens, int columns,
                                                         const ptx::Successor successor) {
  ptx::follow_earlier_grid(successor);
#pragma unroll 1
  for (int token = blockIdx.x * kLookupRows + threadIdx.x / kLookupColumns; token < tokens;
       token += gridDim.x * kLookupRows) {
#pragma unroll 1
    for (int column = threadIdx.x % kLookupColumns; column < columns; column += kLookupColumns) {
      *out.at<uint16_t>(0, token, column) = 0;
    }
  }
}

__global__ __launch_bounds__(kThreads, kLookupBlocksPerSm) void lookup_kernel(
    const __grid_constant__ Params params, const ptx::Successor successor) {
  __shared__ Position positions[kThreads];
  __shared__ int first_ranks[kThreads];
  const LoraProblem& problem = params.problem;
  const LoraBatch& batch = problem.batch;
  const int thread = threadIdx.x;
  const int shift = params.columns_shift;

#pragma unroll 1
  for (int item = blockIdx.x;;) {
    const int first = item / params.strips * params.rows;
    const int rows = min(params.rows, batch.tokens - first);
    const int column = (item % params.strips << shift) + (thread & ((1 << shift) - 1));
    positions[thread].slot = -1;
    __syncthreads();
    if (item == blockIdx.x) ptx::follow_earlier_grid(successor);

    const Index entry = batch.permutation.load(first + thread, thread < rows);
    LoraBatch::Entries entries = batch.load(thread);
    const Index rank = batch.ranks.load(thread, thread < batch.pool_slots);
    if (params.clears && column < problem.columns) {
#pragma unroll 1
      for (int row = thread >> shift; row < rows; row += kThreads >> shift) {
        *problem.out.at<uint16_t>(0, first + row, column) = 0;
      }
    }
    const int token = thread < rows ? batch.token(first + thread, entry) : -1;
    const Index id = problem.ids.load(token, token >= 0);
#pragma unroll 1
    for (int done = 0;; done += kThreads) {
      const LoraSegment segment = batch.segment(entries);
      const int end = min(segment.end - first, rows);
#pragma unroll 1
      for (int row = max(segment.begin - first, 0); row < end; ++row) {
        positions[row].slot = segment.slot;
      }
      if (batch.segments - done <= kThreads) break;
      entries = batch.load(done + kThreads + thread);
    }
    first_ranks[thread] = rank.within(batch.max_rank);
    positions[thread].token = token;
    positions[thread].id = id.value();
    __syncthreads();

#pragma unroll 1
    for (int row = thread >> shift; row < rows; row += kThreads >> shift) {
      const Position position = positions[row];
      const int slot = position.slot;
      if (position.token < 0 || slot < 0) continue;
      if (column >= (slot < kThreads ? first_ranks[slot] : batch.rank(slot))) continue;
      *problem.out.at<uint16_t>(0, position.token, column) =
          problem.embedding(slot, position.id, column);
    }
    if (params.items - item <= gridDim.x) return;
    item += gridDim.x;
    __syncthreads();
  }
}

}  // namespace

Status lookup(const LoraProblem& problem, const Config& /*config*/, const Launch& launch) {
  const Target& target = launch.target;
  const int resident = target.sms() * (target.limits_sms() ? 1 : kLookupBlocksPerSm);
  const int tokens = problem.batch.tokens;
  const bool permuted = problem.batch.permutation.present;
  int rows = kLookupRows;
  int columns = kLookupColumns;
  const auto strips = [&] { return ceil_div(problem.columns, columns); };
  const auto items = [&] { return int64_t{ceil_div(tokens, rows)} * strips(); };
  if (permuted && tokens <= kThreads) {
    // Narrow strips of all the positions save the other launch.
    for (; rows < tokens; rows *= 2) columns /= 2;
  } else {
    // Every item reads all the segments, so items grow once there are enough of them.
    while (rows < kThreads && items() > resident) rows *= 2;
  }
  const Params params{.rows = rows,
                      .columns_shift = std::countr_zero(static_cast<unsigned>(columns)),
                      .clears = !permuted || tokens <= rows,
                      .strips = Divisor(strips()),
                      .items = static_cast<int>(items()),
                      .problem = problem};
  if (!params.clears) {
    const cuda::Grid grid{std::min(ceil_div(tokens, kLookupRows), resident), kThreads};
    NG_TRY(cuda::launch_kernel<clear_kernel>(grid, launch.before_another(), problem.out, tokens,
                                             problem.columns));
  }
  return cuda::launch_kernel<lookup_kernel>({std::min(params.items, resident), kThreads}, launch,
                                            params);
}

}  // namespace ng::portable::lora
