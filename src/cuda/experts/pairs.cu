// Sorts the rows by adapter and expert, in the last CTA, and copies their tokens for the shrink.
#include "core/expert_adapters.hpp"
#include "cuda/experts/rows.cuh"

namespace ng::portable {
namespace {

constexpr int kThreads = 512;

struct Pairing {
  ExpertsProblem problem;
  ExpertAdapters adapters;
  bool whole_chunks;
};

// A counting sort by the whole CTA. Each pair's counter becomes its next position.
__device__ __forceinline__ void list_segments(const Pairing& job, int* counters) {
  const ExpertsProblem& problem = job.problem;
  const ExpertAdapters& adapters = job.adapters;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < adapters.pairs; pair += kThreads) {
    counters[pair] = 0;
    adapters.fill_tables(problem, pair);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < problem.slots(); slot += kThreads) {
    const int pair = adapters.pair_of(problem, slot);
    if (pair != kNoPair) atomicAdd(counters + pair, 1);
  }
  __syncthreads();

  BlockScan<Sum> positions;
  BlockScan<Sum> segments;
#pragma unroll 1
  for (int first = 0; first < adapters.pairs; first += kThreads) {
    const int pair = first + threadIdx.x;
    const int count = pair < adapters.pairs ? counters[pair] : 0;
    const int start = positions.before(count);
    const int segment = segments.before(count == 0 ? 0 : 1);
    if (count == 0) continue;
    counters[pair] = start;
    adapters.set_segment(problem, segment, start, pair);
  }
  for (int empty = segments.total() + threadIdx.x; empty <= adapters.segments; empty += kThreads) {
    adapters.set_segment(problem, empty, positions.total(), kNoPair);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < problem.slots(); slot += kThreads) {
    const int pair = adapters.pair_of(problem, slot);
    if (pair != kNoPair) adapters.permutation[atomicAdd(counters + pair, 1)] = problem.rows[slot];
  }
}

template <ng_dtype kType>
__device__ __forceinline__ void copy_tokens(const Pairing& job) {
  const ExpertsProblem& problem = job.problem;
  Walk<kChunk> walk(problem.hidden());
#pragma unroll 1
  for (Spot at = walk.next(); at.row < problem.slots(); at = walk.next()) {
    const int slot = at.row;
    if (job.adapters.pair_of(problem, slot) == kNoPair) continue;
    const unsigned token = slot / problem.top_k;
    const auto loaded =
        load_chunk<kType>(problem.x, {token, at.col}, problem.hidden(), job.whole_chunks);
    const float weight =
        problem.weighs_input ? load_float(problem.weights, 0, token, slot % problem.top_k) : 1;
    const Chunk<kType> values[] = {
        make_chunk<kType>([&](int i) { return rounded_product(loaded.value(i), weight); })};
    Converted<Scaling::kNone, 1>(job.adapters.inputs, values, at.col, 1).store(problem.rows[slot]);
  }
}

template <ng_dtype kType>
__global__ void __launch_bounds__(kThreads)
    pair_kernel(const __grid_constant__ Pairing job, const ptx::Successor successor) {
  extern __shared__ int counters[];
  ptx::follow_earlier_grid(successor);
  if (blockIdx.x == gridDim.x - 1) list_segments(job, counters);
  if (job.adapters.inputs.codes.present()) copy_tokens<kType>(job);
}

}  // namespace

Status pair_rows(const ExpertsProblem& problem, const ExpertAdapters& adapters,
                 const Launch& launch) {
  constexpr int kBlocksPerSm = 2;
  const int64_t chunks = adapters.inputs.codes.present()
                             ? int64_t{problem.slots()} * Walk<kChunk>::width(problem.hidden())
                             : 0;
  // With few tokens, the CTA that sorts has none to copy.
  const int64_t blocks =
      std::min<int64_t>(ceil_div(chunks, kThreads) + 1, kBlocksPerSm * launch.target.sms());
  const cuda::Grid grid{cuda::blocks_for(blocks, launch.target), kThreads,
                        adapters.pairs * static_cast<int>(sizeof(int))};
  const Pairing job{problem, adapters, has_whole_chunks(problem.x, problem.hidden())};
  return with_value_type(problem.x.dtype, [&](auto type) {
    return cuda::launch_kernel<pair_kernel<decltype(type)::value>>(grid, launch, job);
  });
}

}  // namespace ng::portable
