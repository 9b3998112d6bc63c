// The sort of a few tokens' slots by expert, which every CTA makes for itself.
#pragma once

#include "cuda/sm90/layer/params.cuh"

namespace ng::sm90::layer {

// The first threads each have a slot. This only asks for its id. Under kDown the routing is read
// before the wait for the earlier grid, so it passes by L1, which may hold an earlier layer's.
__device__ __forceinline__ int64_t read_own_id(const ExpertsProblem& experts, Divisor top_k) {
  const int slot = static_cast<int>(threadIdx.x);
  if (slot >= experts.slots()) return -1;
  const Matrix& ids = experts.ids;
  const int token = slot / top_k;
  return ids.dtype == NG_INT64 ? __ldcg(ids.at<long long>(0, token, slot % top_k))
                               : __ldcg(ids.at<int32_t>(0, token, slot % top_k));
}

__device__ __forceinline__ float read_weight(const Matrix& weights, int token, int choice) {
  if (weights.dtype == NG_FLOAT32) return __ldcg(weights.at<float>(0, token, choice));
  const uint16_t bits = __ldcg(weights.at<uint16_t>(0, token, choice));
  return weights.dtype == NG_FLOAT16 ? f16_to_float(bits) : bits_to_float(uint32_t{bits} << 16);
}

// The whole CTA calls it. It fills `sorting()`, and what of `work` depends on the routing.
template <Role kRole>
__device__ __forceinline__ void sort_slots(const Params& params, const ExpertsProblem& experts,
                                           Divisor top_k, int64_t id, Work<kRole>& work) {
  Sorting& table = sorting();
  const int thread = static_cast<int>(threadIdx.x);
  const int token = thread / top_k;
  if (kRole == Role::kDown && thread < experts.slots()) {
    table.weights[thread] = read_weight(experts.weights, token, thread % top_k);
  }
  const int expert = experts.expert_of(id);
  const bool is_local = expert != kNoGroup;
  const uint32_t key = is_local ? expert << kSlotBits | thread : kNoExpertKey;
  if (thread < kMostSlots) table.keys[thread] = key;
  const int local_slots = uniform(__syncthreads_count(is_local));

  int place = 0;
  if (uniform(thread) < experts.slots()) {
#pragma unroll 2
    for (int slot = 0; slot < experts.slots(); slot += 4) {
      const uint4 keys = *reinterpret_cast<const uint4*>(table.keys + slot);
      place += (keys.x < key) + (keys.y < key) + (keys.z < key) + (keys.w < key);
    }
  }
  if (is_local) table.sorted[place] = key;
  Span own{0, local_slots};
  if constexpr (kRole == Role::kDown) {
    if (is_local) {
      table.targets[place] = target_of(token, thread % top_k, top_k.value(), params.tiling.split);
    }
    work.x = own = share_of(local_slots, params.tiling.split, work.rank);
    work.incoming = __syncthreads_count(is_local && token % params.tiling.split == work.rank);
  } else {
    __syncthreads();
  }

  const bool is_head = thread >= own.begin && thread < own.end() &&
                       (thread == own.begin ||
                        expert_in(table.sorted[thread]) != expert_in(table.sorted[thread - 1]));
  const uint32_t heads = __ballot_sync(~0U, is_head);
  if (thread < kMostSlots && lane_index() == 0) table.heads[thread / 32] = heads;
  work.runs = uniform(__syncthreads_count(is_head));

  const bool is_earlier = lane_index() < min(thread, kMostSlots) / 32;
  const int earlier = __reduce_add_sync(~0U, is_earlier ? __popc(table.heads[lane_index()]) : 0);
  if (is_head) table.starts[earlier + __popc(heads & ((1U << lane_index()) - 1))] = thread;
  if (thread == 0) table.starts[work.runs] = own.end();
  __syncthreads();
}

}  // namespace ng::sm90::layer
