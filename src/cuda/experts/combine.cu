// Adds up each token's weighted rows of the second GEMM's result, in the order of its slots.
//
// A warp takes 256 columns of a token. Lane i looks up slot i for it, a turn ahead, so that a turn
// waits for memory once for each eight slots.
#include "cuda/experts/rows.cuh"

namespace ng::portable {
namespace {

constexpr int kRowsInFlight = 8;

__device__ __forceinline__ int lane_row(const ExpertsProblem& problem, unsigned token, int first) {
  const int choice = first + threadIdx.x % 32;
  if (token >= problem.tokens || choice >= problem.top_k) return kNoRow;
  return __ldcg(problem.rows + token * problem.top_k + choice);
}

// Adds up to 32 slots from `first` on. The GEMM's rows are padded to whole chunks.
template <ng_dtype kRowType>
__device__ __forceinline__ void add_slots(const ExpertsProblem& problem, Spot at, int first,
                                          int own_row, float (&sums)[kChunk]) {
  const Matrix& results = problem.down.out;
  const auto* column = static_cast<const uint16_t*>(results.data) + at.col;
  const int count = min(32, problem.top_k - first);
#pragma unroll 1
  for (int lane = 0; lane < count; lane += kRowsInFlight) {
    Chunk<kRowType> values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int row = __shfl_sync(kWholeWarp, own_row, lane + i);
      if (row != kNoRow && at.col < problem.hidden()) {
        values[i].load_whole(column + row * results.row_stride);
      }
    }
    // Widening a weight waits for it, so it is asked for after the rows.
    float own_weight = own_row == kNoRow ? 0 : 1;
    if (own_row != kNoRow && !problem.weighs_input) {
      own_weight = load_float(problem.weights, 0, at.row, first + threadIdx.x % 32);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const float weight = __shfl_sync(kWholeWarp, own_weight, lane + i);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sums[j] += rounded_product(weight, values[i].value(j));
    }
  }
}

template <ng_dtype kType>
__device__ __forceinline__ void add_chunk(const ExpertsProblem& problem, Spot at, bool whole,
                                          float (&sums)[kChunk]) {
  const auto terms = load_chunk<kType>(problem.addend, at, problem.hidden(), whole);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sums[i] = rounded_sum(sums[i], terms.value(i));
}

// `whole` is `has_whole_chunks` of the output and of any addend.
template <ng_dtype kType>
__device__ __forceinline__ void finish(const ExpertsProblem& problem, Spot at, bool whole,
                                       float (&sums)[kChunk]) {
#pragma unroll
  for (float& sum : sums) sum = rounded_product(sum, problem.scale);
  if (problem.addend.present()) [[unlikely]] {
    if (problem.addend.dtype == NG_BFLOAT16) add_chunk<NG_BFLOAT16>(problem, at, whole, sums);
    if (problem.addend.dtype == NG_FLOAT16) add_chunk<NG_FLOAT16>(problem, at, whole, sums);
    if (problem.addend.dtype == NG_FLOAT32) add_chunk<NG_FLOAT32>(problem, at, whole, sums);
  }
  const auto rounded = make_chunk<kType>([&](int i) { return sums[i]; });
  auto* to = problem.out.at<typename Chunk<kType>::Element>(0, at.row, at.col);
  if (whole) {
    if (at.col < problem.hidden()) rounded.store_whole(to);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (at.col + i < problem.hidden()) to[i * problem.out.col_stride] = rounded.element(i);
  }
}

template <ng_dtype kType, ng_dtype kRowType>
__global__ void __launch_bounds__(kStepThreads, 6)
    combine_kernel(const __grid_constant__ ExpertsProblem problem, bool whole,
                   const ptx::Successor successor) {
  Walk<32> walk(problem.hidden());
  Spot next = walk.next();
  int next_row = lane_row(problem, next.row, 0);
  ptx::follow_earlier_grid(successor);
#pragma unroll 1
  while (next.row < problem.tokens) {
    const Spot at = next;
    int own_row = next_row;
    next = walk.next();
    next_row = lane_row(problem, next.row, 0);
    float sums[kChunk] = {};
#pragma unroll 1
    for (int first = 0; first < problem.top_k; first += 32) {
      if (first != 0) own_row = lane_row(problem, at.row, first);
      add_slots<kRowType>(problem, at, first, own_row, sums);
    }
    finish<kType>(problem, at, whole, sums);
  }
}

}  // namespace

Status combine_rows(const ExpertsProblem& problem, const Launch& launch) {
  const int cols = problem.hidden();
  const cuda::Grid grid = Walk<32>::grid(problem.tokens, cols, launch.target);
  const bool whole = has_whole_chunks(problem.out, cols) &&
                     (!problem.addend.present() || has_whole_chunks(problem.addend, cols));
  return with_value_type(problem.out.dtype, [&](auto type) {
    return with_inner_dtype(problem, [&](auto inner) {
      return cuda::launch_kernel<combine_kernel<decltype(type)::value, inner()>>(grid, launch,
                                                                                 problem, whole);
    });
  });
}

}  // namespace ng::portable
