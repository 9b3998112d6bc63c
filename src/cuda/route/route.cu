// Chooses a token's experts and weighs them.
//
// The CTA puts a key for each expert in shared memory, and its first warp does the rest. The k-th
// best of the lanes' best keys is a threshold that at least k keys reach, and seldom many more.
// Those are ranked by counting, so the time hardly depends on k. Keys are distinct, and every sum
// is one warp's, so the CTA's size changes no bit.
//
// With few tokens the time is that of one load and of fetching this code, so loops stay rolled.
#include "cuda/common/block_scan.cuh"
#include "cuda/common/pending.cuh"
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/route/kernels.hpp"

namespace ng::portable {
namespace {

// Lists that are ranked end in zeros, up to a multiple of this.
constexpr int kRankStep = 8;

// The dynamic shared memory.
struct Lists {
  RankKey* ranked;
  RankKey* keys;
  float* logits;
  int* chosen;

  __host__ __device__ static int ranked_count(const RouteProblem& problem) {
    return problem.experts + 32;
  }

  __device__ Lists(const RouteProblem& problem, RankKey* memory)
      : ranked(memory),
        keys(ranked + ranked_count(problem)),
        logits(reinterpret_cast<float*>(keys + problem.experts)),
        chosen(reinterpret_cast<int*>(logits + problem.cols())) {}

  static int bytes(const RouteProblem& problem) {
    return 8 * (ranked_count(problem) + problem.experts) + 4 * (problem.cols() + problem.top_k);
  }
};

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

// A layer's own vectors are seldom in L2.
__device__ __forceinline__ void prefetch_vector(const Matrix& vector, int count) {
  if (!vector.present() || threadIdx.x >= count || threadIdx.x % 8 != 0) return;
  const int bytes = vector.dtype == NG_FLOAT32 ? 4 : 2;
  ptx::prefetch_l2(static_cast<const char*>(vector.data) +
                   vector.offset(0, 0, threadIdx.x) * bytes);
}

// An expert's selection bias waits in the place of its key, for the same thread.
__device__ __forceinline__ void load_logits(const RouteProblem& problem, int token,
                                            const Lists& lists) {
#pragma unroll 1
  for (int col = threadIdx.x; col < problem.cols(); col += blockDim.x) {
    const bool is_biased = problem.selection_bias.present() && col < problem.experts;
    const Pending logit(problem.logits, token, col, true);
    const Pending bias(problem.bias, 0, col, problem.bias.present());
    const Pending selection_bias(problem.selection_bias, 0, col, is_biased);
    lists.logits[col] = logit.value() + bias.value();
    if (is_biased) lists.keys[col] = float_to_bits(selection_bias.value());
  }
}

// Each warp finds it for itself.
__device__ __forceinline__ Softmax whole_softmax(const float* logits, int experts) {
  float shift = -INFINITY;
#pragma unroll 1
  for (int expert = lane(); expert < experts; expert += 32) shift = fmaxf(shift, logits[expert]);
  shift =
      value_of(RankKey{__reduce_max_sync(kWholeWarp, unsigned(rank_key(shift, 0) >> 32))} << 32);
  float total = 0;
#pragma unroll 1
  for (int expert = lane(); expert < experts; expert += 32) total += expf(logits[expert] - shift);
  return {shift, butterfly_sum<32>(total)};
}

__device__ __forceinline__ void make_keys(const RouteProblem& problem, const Softmax& softmax,
                                          const Lists& lists) {
#pragma unroll 1
  for (int expert = threadIdx.x; expert < problem.experts; expert += blockDim.x) {
    float value = lists.logits[expert];
    if (problem.selection_bias.present()) {
      const float bias = bits_to_float(static_cast<uint32_t>(lists.keys[expert]));
      value = problem.score(value, softmax) + bias;
    }
    lists.keys[expert] = rank_key(value, expert);
  }
}

__device__ __forceinline__ RankKey warp_best(RankKey key) {
  const auto own = static_cast<uint32_t>(key >> 32);
  const uint32_t high = __reduce_max_sync(kWholeWarp, own);
  const uint32_t low = __reduce_max_sync(kWholeWarp, own == high ? static_cast<uint32_t>(key) : 0);
  return RankKey{high} << 32 | low;
}

// Makes the keys of the other groups 0. The whole CTA calls it, and a warp takes a group.
__device__ __forceinline__ void keep_best_groups(const RouteProblem& problem, int size,
                                                 const Lists& lists) {
#pragma unroll 1
  for (int group = threadIdx.x / 32; group < problem.groups; group += blockDim.x / 32) {
    RankKey first = 0;
    RankKey second = 0;
#pragma unroll 1
    for (int i = lane(); i < size; i += 32) {
      const RankKey key = lists.keys[group * size + i];
      second = max(second, min(first, key));
      first = max(first, key);
    }
    const RankKey best = warp_best(first);
    const RankKey next = warp_best(first == best ? second : first);
    if (lane() == 0) lists.ranked[group] = problem.group_key(best, next, group);
  }
  __syncthreads();
#pragma unroll 1
  for (int group = threadIdx.x / 32; group < problem.groups; group += blockDim.x / 32) {
    int better = 0;
#pragma unroll 1
    for (int i = lane(); i < problem.groups; i += 32)
      better += lists.ranked[i] > lists.ranked[group];
    if (__reduce_add_sync(kWholeWarp, better) < problem.top_groups) continue;
#pragma unroll 1
    for (int i = lane(); i < size; i += 32) lists.keys[group * size + i] = 0;
  }
  __syncthreads();
}

// How many of the list's first `count` are greater than `key`.
__device__ __forceinline__ int rank_among(const RankKey* list, int count, RankKey key) {
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kRankStep) {
#pragma unroll
    for (int i = 0; i < kRankStep; i += 2) {
      const ulonglong2 pair = *reinterpret_cast<const ulonglong2*>(list + first + i);
      rank += (pair.x > key) + (pair.y > key);
    }
  }
  return rank;
}

// The least key that is worth ranking. It is 1 if fewer than k lanes have any.
__device__ __forceinline__ RankKey find_threshold(const RouteProblem& problem, const Lists& lists) {
  RankKey best = 0;
#pragma unroll 4
  for (int i = lane(); i < problem.experts; i += 32) best = max(best, lists.keys[i]);
  lists.ranked[lane()] = best;
  __syncwarp();
  const bool is_last = rank_among(lists.ranked, 32, best) == problem.top_k - 1;
  __syncwarp();
  return max(warp_best(is_last ? best : 0), RankKey{1});
}

// One warp calls it. At least k keys are not 0.
__device__ __forceinline__ void choose(const RouteProblem& problem, const Lists& lists) {
  const RankKey threshold = find_threshold(problem, lists);
  int count = 0;
#pragma unroll 2
  for (int first = 0; first < problem.experts; first += 32) {
    const RankKey key = first + lane() < problem.experts ? lists.keys[first + lane()] : 0;
    const unsigned reaching = __ballot_sync(kWholeWarp, key >= threshold);
    if (key >= threshold) lists.ranked[count + __popc(reaching & (1U << lane()) - 1)] = key;
    count += __popc(reaching);
  }
  if (lane() < kRankStep) lists.ranked[count + lane()] = 0;
  __syncwarp();
#pragma unroll 1
  for (int i = lane(); i < count; i += 32) {
    const RankKey key = lists.ranked[i];
    const int rank = rank_among(lists.ranked, count, key);
    if (rank < problem.top_k) lists.chosen[rank] = index_of(key);
  }
}

// One warp calls it. The scores wait in the place of the keys, which are done with.
__device__ __forceinline__ void write_choices(const RouteProblem& problem, int token,
                                              Softmax softmax, const Lists& lists) {
  if (!problem.needs_whole_softmax()) softmax.shift = lists.logits[max(lists.chosen[0], 0)];
  auto* scores = reinterpret_cast<float*>(lists.keys);
  float sum = 0;
#pragma unroll 1
  for (int i = lane(); i < problem.top_k; i += 32) {
    const int expert = lists.chosen[i];
    scores[i] = expert == kNoGroup ? 0 : problem.score(lists.logits[expert], softmax);
    sum += scores[i];
  }
  sum = butterfly_sum<32>(sum);
#pragma unroll 1
  for (int i = lane(); i < problem.top_k; i += 32) {
    problem.write_choice(token, i, lists.chosen[i], scores[i], sum);
  }
#pragma unroll 1
  for (int i = lane(); i < problem.shared_experts; i += 32) {
    problem.write_shared(token, i, lists.logits);
  }
}

__global__ void __launch_bounds__(kMaxRouteThreads)
    route_kernel(const __grid_constant__ RouteProblem problem, int group_size,
                 const ptx::Successor successor) {
  extern __shared__ __align__(16) RankKey memory[];
  const Lists lists(problem, memory);
  if (blockIdx.x == 0) {
    prefetch_vector(problem.bias, problem.cols());
    prefetch_vector(problem.selection_bias, problem.experts);
    prefetch_vector(problem.expert_scale, problem.experts);
  }
  ptx::follow_earlier_grid(successor);

#pragma unroll 1
  for (unsigned token = blockIdx.x;;) {
    uint8_t padding = 0;  // It is tested late, so that the logits do not wait for it.
    if (problem.padding.present()) padding = *problem.padding.at<uint8_t>(0, 0, token);
    load_logits(problem, token, lists);
    Softmax softmax;
    if (problem.needs_whole_softmax()) {
      __syncthreads();
      softmax = whole_softmax(lists.logits, problem.experts);
    }
    make_keys(problem, softmax, lists);
    __syncthreads();
    if (problem.top_groups < problem.groups) keep_best_groups(problem, group_size, lists);

    if (padding != 0) [[unlikely]] {
#pragma unroll 1
      for (int i = threadIdx.x; i < problem.top_k + problem.shared_experts; i += blockDim.x) {
        problem.write_padding(token, i);
      }
    } else if (threadIdx.x < 32) {
      if (problem.table.present()) {
#pragma unroll 1
        for (int i = lane(); i < problem.top_k; i += 32) {
          lists.chosen[i] = problem.listed_expert(token, i);
        }
      } else {
        choose(problem, lists);
      }
      __syncwarp();
      write_choices(problem, token, softmax, lists);
    }
    token += gridDim.x;
    if (token >= problem.tokens) break;
    __syncthreads();
  }
}

}  // namespace

Status launch_route(const RouteProblem& problem, const Config& config, const Launch& launch) {
  const cuda::Grid grid{cuda::blocks_for(problem.tokens, launch.target), config.values[0],
                        Lists::bytes(problem)};
  return cuda::launch_kernel<route_kernel>(grid, launch, problem, problem.experts / problem.groups);
}

}  // namespace ng::portable
