// The steps of an expert layer around its two grouped products.
//
// A slot is one of a token's top-k choices. The slots that name a local expert are sorted by
// expert, and then by their own order, and each becomes one row of both products.
#pragma once

#include <cstdint>

#include "core/gemm_problem.hpp"
#include "core/grouping.hpp"
#include "core/kernel.hpp"
#include "core/quant_arithmetic.hpp"

namespace ng {

// The routing kernel keeps two counters for each in shared memory.
inline constexpr int kMaxExperts = 4096;
inline constexpr int kNoRow = -1;

// The part of one product that lies in scratch, with a row for each slot.
struct ExpertProduct {
  int k = 0;
  Matrix codes;        // Its rows are padded to whole scale blocks.
  Matrix scales;       // Absent for 16-bit codes.
  Matrix out;          // Of the layer's `result_dtype`.
  TokenTileList list;  // For the routing to fill, if `tile_tokens` is not 0.
  int tile_tokens = 0;
};

// Arguments are already checked, and no extent is 0.
struct ExpertsProblem {
  int tokens = 0;
  int top_k = 0;
  int experts = 0;
  int first_expert = 0;
  Matrix x;
  Matrix ids;
  Matrix weights;
  Matrix out;         // It may be `x`, which only the first step reads.
  Matrix map;         // Optional: each id's local expert, by column. It may hold any values.
  int known_ids = 0;  // The length of `map`, or else `experts`.
  float scale = 1;

  int32_t* rows = nullptr;  // Scratch: each slot's row, or kNoRow.
  int32_t* ends = nullptr;  // Scratch: the row before which each expert ends.
  ExpertProduct gate_up;
  ExpertProduct down;
  Format input = formats::kFp8Group;  // Of both GEMMs: 16-bit, or E4M3 with FP32 scales.

  constexpr ng_dtype result_dtype() const {
    return input.bits() == 16 ? input.dtype() : NG_BFLOAT16;
  }

  NG_HOST_DEVICE constexpr int slots() const { return tokens * top_k; }
  NG_HOST_DEVICE constexpr int hidden() const { return gate_up.k; }
  NG_HOST_DEVICE constexpr int intermediate() const { return down.k; }

  // A local expert, or kNoGroup.
  NG_HOST_DEVICE int expert_of(int64_t id) const {
    const int known = id < first_expert ? kNoGroup : group_or_none(id - first_expert, known_ids);
    if (known == kNoGroup || !map.present()) return known;
    return group_or_none(load_index(map, 0, known), experts);
  }
};

// One back end's steps, in their order.
struct ExpertSteps {
  using Step = Status (*)(const ExpertsProblem&, const Launch&);
  Step route;     // Sorts the slots, and converts each token into its rows of `gate_up`.
  Step activate;  // Converts the SwiGLU of `gate_up.out` into `down`.
  Step combine;   // Adds up each token's rows of `down.out`.
};

NG_HOST_DEVICE float activation_scale(uint32_t amax_bits) {
  return scale_from_amax(amax_bits, NG_SCALE_AMAX, false);
}

}  // namespace ng
