// The steps of an expert layer around its two grouped products.
//
// A slot is one of a token's top-k choices. The slots that name a local expert are sorted by
// expert, and each becomes one row of both products. Their order within an expert is left open,
// since no GEMM's bits depend on where in its group a row lies.
#pragma once

#include <cstdint>

#include "core/gemm_problem.hpp"
#include "core/grouping.hpp"
#include "core/kernel.hpp"
#include "core/quant_arithmetic.hpp"

namespace ng {

// The sort keeps two counters for each in shared memory.
inline constexpr int kMaxExperts = 4096;
inline constexpr int kNoRow = -1;

// What the steps know of one product.
struct ExpertProduct {
  int k = 0;
  Scaling scaling = Scaling::kNone;  // Of its input, which is E4M3, or under kNone 16-bit.
  bool pow2_scales = false;
  int group_shift = 7;         // log2 of a group's width: 5 or 7.
  GroupFactors given_scale{};  // By expert.

  // The rest lies in scratch.
  Matrix codes{};        // Its rows are padded to whole scale blocks.
  Matrix scales{};       // Absent under kNone. A given scale is repeated for each row.
  Matrix out{};          // Of the layer's `inner_dtype`.
  TokenTileList list{};  // For the sort to fill, if `tile_tokens` is not 0.
  int tile_tokens = 0;

  NG_HOST_DEVICE float found_scale(uint32_t amax_bits) const {
    return scale_from_amax(amax_bits, NG_SCALE_AMAX, pow2_scales);
  }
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
  Matrix out;         // It may be `x`, since only the last kernel writes it.
  Matrix map;         // Optional: each id's local expert, by column. It may hold any values.
  int known_ids = 0;  // The length of `map`, or else `experts`.
  float scale = 1;
  bool weighs_input = false;  // A slot's weight multiplies x, rounded to its dtype, not the result.
  // Of both GEMMs' results, of the activation's, and of an input that is not quantised.
  ng_dtype inner_dtype = NG_BFLOAT16;

  int32_t* rows = nullptr;  // Scratch: each slot's row, or kNoRow.
  int32_t* ends = nullptr;  // Scratch: the row before which each expert ends.
  // Scratch, for a first GEMM that gathers: each row's token. `gate_up.codes` then has a row for
  // each token, or is absent if the GEMM reads x itself. Not where `converts_each_slot`.
  int32_t* sources = nullptr;
  int32_t* row_experts = nullptr;  // Scratch, where `activates_by_expert`: each row's expert.
  ExpertProduct gate_up;
  ExpertProduct down;

  Activation activation;
  GroupFactors up_scale{};  // By expert. It multiplies the rounded u.
  Matrix addend;            // Optional, and added after `scale`. It may be `out`.

  NG_HOST_DEVICE constexpr int slots() const { return tokens * top_k; }
  NG_HOST_DEVICE constexpr int hidden() const { return gate_up.k; }
  NG_HOST_DEVICE constexpr int intermediate() const { return down.k; }

  // Whether a token's rows of the first product can differ.
  NG_HOST_DEVICE constexpr bool converts_each_slot() const {
    return weighs_input || gate_up.given_scale.stride != 0;
  }
  NG_HOST_DEVICE constexpr bool activates_by_expert() const {
    return up_scale.stride != 0 || down.given_scale.stride != 0;
  }

  // A local expert, or kNoGroup.
  NG_HOST_DEVICE int expert_of(int64_t id) const {
    const int known = id < first_expert ? kNoGroup : group_or_none(id - first_expert, known_ids);
    if (known == kNoGroup || !map.present()) return known;
    return group_or_none(load_index(map, 0, known), experts);
  }

  NG_HOST_DEVICE void record_row(int row, int token, int expert) const {
    if (sources != nullptr) sources[row] = token;
    if (row_experts != nullptr) row_experts[row] = expert;
  }
};

struct ExpertAdapters;

// One back end's steps, in their order.
struct ExpertSteps {
  using Step = Status (*)(const ExpertsProblem&, const Launch&);
  Step sort;      // Gives the slots their rows, and converts the tokens into `gate_up`.
  Step activate;  // Converts the activation of `gate_up.out` into `down`.
  // Adds up each token's rows of `down.out`. This and `activate` read what the sort wrote before
  // their PDL wait, so a kernel of ours must lie between.
  Step combine;
  // With adapters, it follows the sort.
  Status (*pair_up)(const ExpertsProblem&, const ExpertAdapters&, const Launch&);
};

}  // namespace ng
