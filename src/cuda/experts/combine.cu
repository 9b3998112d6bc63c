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
  const auto pitch = static_cast<uint32_t>(results.row_stride);
  const int count = min(32, problem.top_k - first);
#pragma unroll 1
  for (int lane = 0; lane < count; lane += kRowsInFlight) {
    Chunk<kRowType> values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int row = __shfl_sync(kWholeWarp, own_row, lane + i);
      ptx::ld_global_if(row != kNoRow && at.col < problem.hidden(), values[i].words,
                        column + uint64_t{static_cast<uint32_t>(row)} * pitch);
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

// `kWhole` says that the output has whole chunks, and that any addend has them too, of its dtype.
template <ng_dtype kType, bool kWhole>
__device__ __forceinline__ void finish(const ExpertsProblem& problem, Spot at,
                                       float (&sums)[kChunk]) {
  if (at.col >= problem.hidden()) return;
#pragma unroll
  for (float& sum : sums) sum = rounded_product(sum, problem.scale);
  if constexpr (kWhole) {
    if (problem.addend.present()) {
      const auto terms = load_chunk<kType>(problem.addend, at, problem.hidden(), true);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] = rounded_sum(sums[i], terms.value(i));
    }
    make_chunk<kType>([&](int i) {
      return sums[i];
    }).store_whole(problem.out.at<typename Chunk<kType>::Element>(0, at.row, at.col));
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (at.col + i >= problem.hidden()) break;
      if (problem.addend.present()) {
        sums[i] = rounded_sum(sums[i], load_float(problem.addend, 0, at.row, at.col + i));
      }
      store_float(problem.out, 0, at.row, at.col + i, sums[i]);
    }
  }
}

template <ng_dtype kType, ng_dtype kRowType, bool kWhole>
__global__ void __launch_bounds__(kStepThreads, kWhole ? 6 : 4)
    combine_kernel(const __grid_constant__ ExpertsProblem problem, const ptx::Successor successor) {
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
    finish<kType, kWhole>(problem, at, sums);
  }
}

}  // namespace

Status combine_rows(const ExpertsProblem& problem, const Launch& launch) {
  const int cols = problem.hidden();
  const cuda::Grid grid = Walk<32>::grid(problem.tokens, cols, launch.target);
  const Matrix& addend = problem.addend;
  const bool whole =
      has_whole_chunks(problem.out, cols) &&
      (!addend.present() || (addend.dtype == problem.out.dtype && has_whole_chunks(addend, cols)));
  return with_inner_dtype(problem, [&](auto inner) {
    constexpr ng_dtype kInner = inner();
    if (!whole) {
      return cuda::launch_kernel<combine_kernel<NG_FLOAT32, kInner, false>>(grid, launch, problem);
    }
    return with_value_type(problem.out.dtype, [&](auto type) {
      return cuda::launch_kernel<combine_kernel<type(), kInner, true>>(grid, launch, problem);
    });
  });
}

}  // namespace ng::portable
