// The step that lets LoRA's kernels work on the rows of an expert layer.
//
// Those kernels know one index into a pool. So a pair of an adapter and an expert is numbered
// `adapter * experts + expert`, and the rows of each pair that has any become one segment. Their
// order within it is left open, since no row's bits depend on it.
#pragma once

#include <cstdint>

#include "core/experts_problem.hpp"
#include "core/lora_problem.hpp"

namespace ng {

// The step keeps a counter for each in shared memory.
inline constexpr int kMaxExpertPairs = 16384;
inline constexpr int kNoPair = -1;

// A pool's ranks and scalings, and their copies by pair.
struct PairTables {
  Indices ranks;
  Matrix scalings;
  int slices = 0;  // 0 without a pool.
  // The activation multiplies u by this, so the last slice's scaling is divided by it.
  GroupFactors up_scale{};
  int32_t* pair_ranks = nullptr;
  float* pair_scalings = nullptr;

  NG_HOST_DEVICE void fill(int pair, int adapter, int expert) const {
    if (slices == 0) return;
    pair_ranks[pair] = ranks.load(adapter).value();
    for (int slice = 0; slice < slices; ++slice) {
      const float divisor = slice == slices - 1 ? up_scale.or_one(expert) : 1;
      pair_scalings[pair * slices + slice] = *scalings.at<float>(0, adapter, slice) / divisor;
    }
  }
};

struct ExpertAdapters {
  Matrix of_tokens;  // Each token's adapter, by column. It may hold any values.
  int count = 0;     // Of adapters.
  int pairs = 0;
  int segments = 0;  // The most that there can be. Those past the last are empty.

  // The rest lies in scratch. The first three have an entry for each segment, and one more.
  int32_t* starts = nullptr;
  int32_t* segment_pairs = nullptr;
  int32_t* segment_adapters = nullptr;  // For a factor that the experts share.
  int32_t* permutation = nullptr;       // Each position's row.
  PairTables gate_up;
  PairTables down;
  // If its codes are present, they get the first GEMM's input in 16 bits, for rows that have a
  // pair.
  ExpertProduct inputs;

  NG_HOST_DEVICE int pair_of(const ExpertsProblem& layer, int slot) const {
    const int token = slot / layer.top_k;
    const int adapter = group_or_none(load_index(of_tokens, 0, token), count);
    const int expert = layer.expert_of(load_index(layer.ids, token, slot % layer.top_k));
    return adapter == kNoGroup || expert == kNoGroup ? kNoPair : adapter * layer.experts + expert;
  }

  NG_HOST_DEVICE void fill_tables(const ExpertsProblem& layer, int pair) const {
    gate_up.fill(pair, pair / layer.experts, pair % layer.experts);
    down.fill(pair, pair / layer.experts, pair % layer.experts);
  }

  NG_HOST_DEVICE void set_segment(const ExpertsProblem& layer, int segment, int start,
                                  int pair) const {
    starts[segment] = start;
    segment_pairs[segment] = pair;
    segment_adapters[segment] = pair == kNoPair ? kNoPair : pair / layer.experts;
  }
};

}  // namespace ng
