// Chooses a token's experts and weighs them.
//
// Each thread scores kEach experts. Lane i of every warp contributes to column i, and the k-th best
// of the 32 columns' maxima is a threshold that at least k experts reach, and seldom many more.
// Those are listed and ranked by counting, so the time hardly depends on k. Keys are distinct, and
// every sum is one warp's, so the CTA's size changes no bit.
//
// With few tokens the time is that of one load and of the longest chain of instructions.
#include "core/divisor.hpp"
#include "core/epilogue.hpp"
#include "cuda/common/any_float.cuh"
#include "cuda/common/block_scan.cuh"
#include "cuda/launch.cuh"
#include "cuda/prologue/pieces.cuh"
#include "cuda/ptx/access.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/route/kernels.hpp"

namespace ng::portable {
namespace {

// Lists that are ranked end in zeros, up to a multiple of this.
constexpr int kRankStep = 8;

struct Routing {
  RouteProblem problem;
  Divisor group_size;
};

struct alignas(16) Columns {
  Order best[32];   // Halved, for `exceeds`, which can only lower the threshold.
  Order first[32];  // Of the first 32 experts.
  int listed;
};

// The dynamic shared memory.
struct Lists {
  RankKey* listed;
  RankKey* groups;
  float* logits;
  Order* orders;  // Later, the chosen experts' scores.
  int* chosen;

  __host__ __device__ static int padded(int count) { return round_up(count, kRankStep); }

  __device__ Lists(const RouteProblem& problem, RankKey* memory)
      : listed(memory),
        groups(listed + padded(problem.experts)),
        logits(reinterpret_cast<float*>(groups + padded(problem.groups))),
        orders(reinterpret_cast<Order*>(logits + problem.experts)),
        chosen(reinterpret_cast<int*>(orders + problem.experts)) {}

  __host__ __device__ static int keys(const RouteProblem& problem) {
    return padded(problem.experts) + padded(problem.groups);
  }
  static int bytes(const RouteProblem& problem) {
    return 8 * keys(problem) + 4 * (2 * problem.experts + problem.top_k);
  }
};

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int own_expert(int i) { return threadIdx.x + i * blockDim.x; }

// A layer's own vectors are seldom in L2.
__device__ __forceinline__ void prefetch_vector(const Matrix& vector, int count) {
  if (vector.present() && threadIdx.x < count)
    ptx::prefetch_l2(float_address(vector, 0, threadIdx.x));
}

// A thread's elements of one row, with 0 past its end. All loads are in flight together.
template <int kEach>
class Elements {
 public:
  __device__ Elements(const Matrix& matrix, int row)
      : matrix_(matrix),
        at_(float_address(matrix, row, threadIdx.x)),
        step_(matrix.col_stride * blockDim.x * float_bytes(matrix)) {
    asm volatile("" : "+l"(at_), "+l"(step_));  // They are ready before the PDL wait.
  }

  __device__ void load(int count) {
    if (!matrix_.present()) return;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      elements_[i].load(matrix_, at_ + i * step_, own_expert(i) < count);
    }
  }

  __device__ float value(int i) const { return elements_[i].value(matrix_); }

 private:
  const Matrix& matrix_;
  const char* at_;
  int64_t step_;
  AnyFloat elements_[kEach];
};

// Each warp finds it for itself.
__device__ __forceinline__ Softmax whole_softmax(const float* logits, int experts) {
  float shift = -INFINITY;
#pragma unroll 1
  for (int expert = lane(); expert < experts; expert += 32) shift = fmaxf(shift, logits[expert]);
  shift = value_of(__reduce_max_sync(kWholeWarp, order_of(shift)));
  float total = 0;
#pragma unroll 1
  for (int expert = lane(); expert < experts; expert += 32) total += expf(logits[expert] - shift);
  return {shift, butterfly_sum<32>(total)};
}

// 1 if the first is greater, where neither has its top bit set. A count of comparisons compiles to
// a chain of conditional moves, which takes three times as long.
template <class Unsigned>
__device__ __forceinline__ int exceeds(Unsigned first, Unsigned second) {
  return ptx::opaque(static_cast<uint32_t>(second - first >> 8 * sizeof(Unsigned) - 32)) >> 31;
}

// How many of the list's first `count` are greater than `key`.
__device__ __forceinline__ int rank_among(const RankKey* list, int count, RankKey key) {
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += kRankStep) {
#pragma unroll
    for (int i = 0; i < kRankStep; i += 2) {
      const ulonglong2 pair = *reinterpret_cast<const ulonglong2*>(list + first + i);
      rank += exceeds<RankKey>(pair.x, key) + exceeds<RankKey>(pair.y, key);
    }
  }
  return rank;
}

// A whole warp calls it.
__device__ __forceinline__ RankKey group_key(const Routing& job, int group, const Order* orders) {
  const int size = job.group_size.value();
  Order first = 0;
  Order second = 0;
#pragma unroll 1
  for (int i = lane(); i < size; i += 32) {
    const Order order = orders[group * size + i];
    second = max(second, min(first, order));
    first = max(first, order);
  }
  const Order best = __reduce_max_sync(kWholeWarp, first);
  const unsigned holders = __ballot_sync(kWholeWarp, first == best);
  const Order next = __reduce_max_sync(kWholeWarp, holders == 1U << lane() ? second : first);
  return job.problem.group_key(best, next, group);
}

// Makes the orders of the other groups' experts 0. The whole CTA calls it.
template <int kEach>
__device__ __forceinline__ void keep_best_groups(const Routing& job, const Lists& lists,
                                                 Order (&orders)[kEach]) {
  const RouteProblem& problem = job.problem;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (orders[i] != 0) lists.orders[own_expert(i)] = orders[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int group = threadIdx.x / 32; group < problem.groups; group += blockDim.x / 32) {
    const RankKey key = group_key(job, group, lists.orders);
    if (lane() == 0) lists.groups[group] = key;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const RankKey key = lists.groups[min(own_expert(i) / job.group_size, problem.groups - 1)];
    if (rank_among(lists.groups, problem.groups, key) >= problem.top_groups) orders[i] = 0;
  }
}

// The least order that is worth ranking, which is 1 if fewer than k columns have any.
__device__ __forceinline__ Order find_threshold(const Columns& columns, int top_k) {
  const Order own = columns.best[lane()];
  int better = 0;
#pragma unroll
  for (int i = 0; i < 32; i += 4) {
    const uint4 four = *reinterpret_cast<const uint4*>(columns.best + i);
    better +=
        exceeds(four.x, own) + exceeds(four.y, own) + exceeds(four.z, own) + exceeds(four.w, own);
  }
  const Order least = __reduce_min_sync(kWholeWarp, better < top_k ? own : UINT32_MAX);
  return top_k > 32 ? 1 : max(2 * least, 1U);
}

// The whole CTA calls it, and `chosen` is ready after its next barrier. At least k orders are not
// 0.
template <int kEach>
__device__ __forceinline__ void choose(const RouteProblem& problem, const Order (&orders)[kEach],
                                       Columns& columns, const Lists& lists) {
  Order best = 0;
#pragma unroll
  for (const Order order : orders) best = max(best, order);
  atomicMax(columns.best + lane(), best / 2);
  if (threadIdx.x < 32) columns.first[lane()] = orders[0];
  __syncthreads();

  const Order threshold = find_threshold(columns, problem.top_k);
  // If k of the first experts reach it, later ones lose a tie. So a token of zeros is not slow.
  const bool ties_lose =
      __popc(__ballot_sync(kWholeWarp, columns.first[lane()] >= threshold)) >= problem.top_k;
  bool reaches[kEach];
  int count = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    reaches[i] = orders[i] >= threshold + (ties_lose && own_expert(i) >= 32);
    count += reaches[i];
  }
  int place = count == 0 ? 0 : atomicAdd(&columns.listed, count);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (reaches[i]) lists.listed[place++] = rank_key(orders[i], own_expert(i));
  }
  __syncthreads();

  const int listed = columns.listed;
#pragma unroll 1
  for (int i = threadIdx.x; i < listed; i += blockDim.x) {
    const RankKey key = lists.listed[i];
    const int rank = rank_among(lists.listed, listed, key);
    if (rank < problem.top_k) lists.chosen[rank] = index_of(key);
  }
}

// One warp calls it.
__device__ __forceinline__ void write_choices(const RouteProblem& problem, int token,
                                              Softmax softmax, const Lists& lists) {
  if (!problem.needs_whole_softmax()) softmax.shift = lists.logits[max(lists.chosen[0], 0)];
  float sum = 0;
#pragma unroll 1
  for (int i = lane(); i < problem.top_k; i += 32) {
    const int expert = lists.chosen[i];
    const float score = expert == kNoGroup ? 0 : problem.score(lists.logits[expert], softmax);
    lists.orders[i] = float_to_bits(score);
    sum += score;
  }
  sum = butterfly_sum<32>(sum);
#pragma unroll 1
  for (int i = lane(); i < problem.top_k; i += 32) {
    problem.write_choice(token, i, lists.chosen[i], bits_to_float(lists.orders[i]), sum);
  }
}

__device__ __forceinline__ void write_token(const RouteProblem& problem, int token, bool is_padding,
                                            const Softmax& softmax, const Lists& lists) {
  if (is_padding) [[unlikely]] {
#pragma unroll 1
    for (int i = threadIdx.x; i < problem.top_k + problem.shared_experts; i += blockDim.x) {
      problem.write_padding(token, i);
    }
    return;
  }
  if (threadIdx.x < 32) write_choices(problem, token, softmax, lists);
#pragma unroll 1
  for (int i = blockDim.x - 1 - threadIdx.x; i < problem.shared_experts; i += blockDim.x) {
    problem.write_shared(token, i);
  }
}

template <int kEach>
__global__ void __launch_bounds__(kMaxRouteThreads, 1)
    route_kernel(const __grid_constant__ Routing job, const ptx::Successor successor) {
  extern __shared__ __align__(16) RankKey memory[];
  __shared__ Columns columns;
  const RouteProblem& problem = job.problem;
  const Lists lists(problem, memory);
  if (blockIdx.x == 0) {
    prefetch_vector(problem.bias, problem.experts);
    prefetch_vector(problem.selection_bias, problem.experts);
    prefetch_vector(problem.expert_scale, problem.experts);
  }

#pragma unroll 1
  for (unsigned token = blockIdx.x;;) {
#pragma unroll 1
    for (int i = threadIdx.x; i < Lists::keys(problem); i += blockDim.x) memory[i] = 0;
    if (threadIdx.x < 32) columns.best[lane()] = 0;
    if (threadIdx.x == 0) columns.listed = 0;
    Elements<kEach> given(problem.logits, token);
    Elements<kEach> bias(problem.bias, 0);
    Elements<kEach> selection_bias(problem.selection_bias, 0);
    __syncthreads();
    ptx::follow_earlier_grid(successor);

    given.load(problem.experts);
    bias.load(problem.experts);
    selection_bias.load(problem.experts);
    uint8_t padding = 0;  // It is tested late, so that nothing waits for it.
    if (problem.padding.present()) padding = *problem.padding.at<uint8_t>(0, 0, token);
    float values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = given.value(i) + bias.value(i);
      if (own_expert(i) < problem.experts) lists.logits[own_expert(i)] = values[i];
    }
    Softmax softmax;
    if (problem.needs_whole_softmax()) {
      __syncthreads();
      softmax = whole_softmax(lists.logits, problem.experts);
    }

    if (problem.table.present()) {
#pragma unroll 1
      for (int i = threadIdx.x; i < problem.top_k; i += blockDim.x) {
        lists.chosen[i] = problem.listed_expert(token, i);
      }
    } else {
      if (problem.selection_bias.present()) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          values[i] = rounded_sum(problem.score(values[i], softmax), selection_bias.value(i));
        }
      }
      Order orders[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        orders[i] = own_expert(i) < problem.experts ? order_of(values[i]) : 0;
      }
      if (problem.top_groups < problem.groups) keep_best_groups(job, lists, orders);
      choose(problem, orders, columns, lists);
    }
    __syncthreads();
    write_token(problem, token, padding != 0, softmax, lists);
    token += gridDim.x;
    if (token >= problem.tokens) break;
    __syncthreads();
  }
}

}  // namespace

Status launch_route(const RouteProblem& problem, const Config& config, const Launch& launch) {
  const int each = config.values[0];
  const cuda::Grid grid{cuda::blocks_for(problem.tokens, launch.target),
                        route_threads(problem, each), Lists::bytes(problem)};
  const Routing job{problem, Divisor(problem.experts / problem.groups)};
  if (each == 1) return cuda::launch_kernel<route_kernel<1>>(grid, launch, job);
  if (each == 2) return cuda::launch_kernel<route_kernel<2>>(grid, launch, job);
  return cuda::launch_kernel<route_kernel<4>>(grid, launch, job);
}

}  // namespace ng::portable
