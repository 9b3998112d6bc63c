// Adds up each token's weighted rows of the second GEMM's result, in the order of its slots.
//
// A warp takes 256 columns of a token, and adds eight slots in a round. Its lanes look up their
// rows a round ahead, so a round waits for memory once.
#include "cuda/common/any_float.cuh"
#include "cuda/experts/rows.cuh"

namespace ng::portable {
namespace {

constexpr int kRound = 8;

__device__ __forceinline__ int lane_row(const ExpertsProblem& problem, unsigned token, int first) {
  const int choice = first + threadIdx.x % kRound;
  if (token >= problem.tokens || choice >= problem.top_k) return kNoRow;
  return __ldcg(problem.rows + token * problem.top_k + choice);
}

// The GEMM's rows are padded to whole chunks. What is not wanted is read from the first row or
// column, and then dropped, since under a condition the loads would wait for one another.
template <ng_dtype kRowType>
__device__ __forceinline__ void add_round(const ExpertsProblem& problem, Spot at, int first,
                                          int own_row, float (&sums)[kChunk]) {
  const Matrix& results = problem.down.out;
  const auto* column =
      static_cast<const uint16_t*>(results.data) + (at.col < problem.hidden() ? at.col : 0);
  const auto pitch = static_cast<uint32_t>(results.row_stride);
  AnyFloat given;
  given.load(problem.weights, float_address(problem.weights, at.row, first + threadIdx.x % kRound),
             own_row != kNoRow);
  const unsigned used = __ballot_sync(kWholeWarp, own_row != kNoRow);
  Chunk<kRowType> values[kRound];
#pragma unroll
  for (int i = 0; i < kRound; ++i) {
    const uint32_t row = __shfl_sync(kWholeWarp, max(own_row, 0), i);
    values[i] = std::bit_cast<Chunk<kRowType>>(
        __ldcs(reinterpret_cast<const uint4*>(column + uint64_t{row} * pitch)));
  }
  const float own_weight = problem.weighs_input ? 1 : given.value(problem.weights);
#pragma unroll
  for (int i = 0; i < kRound; ++i) {
    const float weight = __shfl_sync(kWholeWarp, own_weight, i);
#pragma unroll
    for (uint32_t& word : values[i].words) word &= -(used >> i & 1);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) sums[j] += rounded_product(weight, values[i].value(j));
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
  Walk<32 * kChunk> walk(problem.hidden());
  Spot next = walk.next();
  int next_row = lane_row(problem, next.row, 0);
  ptx::follow_earlier_grid(successor);
#pragma unroll 1
  while (next.row < problem.tokens) {
    const Spot at = next;
    next = walk.next();
    float sums[kChunk] = {};
#pragma unroll 1
    for (int first = 0; first < problem.top_k; first += kRound) {
      const int own_row = next_row;
      const bool is_last = first + kRound >= problem.top_k;
      next_row = lane_row(problem, is_last ? next.row : at.row, is_last ? 0 : first + kRound);
      add_round<kRowType>(problem, at, first, own_row, sums);
    }
    finish<kType, kWhole>(problem, at, sums);
  }
}

}  // namespace

Status combine_rows(const ExpertsProblem& problem, const Launch& launch) {
  const int cols = problem.hidden();
  const cuda::Grid grid = Walk<32 * kChunk>::grid(problem.tokens, cols, launch.target);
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
