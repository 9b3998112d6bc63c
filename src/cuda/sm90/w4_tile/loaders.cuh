// The two warps that fill the 4-bit tile loop's rings: one of weights, and one of tokens.
//
// Every consumer warp arrives to empty a slot of tokens. A stage of weights, which threads read
// themselves, takes an arrival from each: racecheck does not follow a warp's elected one. So does a
// slot of FP8 tokens, for its scales, which each lane of the loader gathers.
#pragma once

#include "cuda/sm90/common/w4_operand.cuh"
#include "cuda/sm90/w4_tile/layout.hpp"

namespace ng::sm90::w4 {

// The loop's one argument.
struct LoopParams : Params {
  MappedOperand w;
  bool swapped;  // `problem` is the transpose of the caller's, but for the epilogue.
  MappedGroups groups;
};

inline constexpr int kTokenBarriers = kStageBarriers + kMaxSlots * kPairBytes;

template <Design kDesign>
struct WeightStage : Position<kStageBarriers> {
  static constexpr int kFirst = kDesign.weight_ring();
  static constexpr int kBytes = kDesign.stage_bytes();
  static constexpr int kCodeBytes = kDesign.code_bytes();

  __device__ int codes() const { return kFirst + index * kBytes; }
  __device__ int scales() const { return codes() + kCodeBytes; }
};

template <Design kDesign>
struct TokenSlot : Position<kTokenBarriers> {
  static constexpr int kFirst = kDesign.token_ring();
  static constexpr int kBytes = kDesign.span_bytes();
  static constexpr int kSlots = kDesign.token_slots();
  static_assert(kSlots <= kMaxSlots && kTokenBarriers + kMaxSlots * kPairBytes <= kFirst);

  __device__ void advance() { Position::advance(kSlots); }
  __device__ int offset() const { return kFirst + index * kBytes; }
  __device__ int scales() const {
    constexpr int kScales = kDesign.token_scales();
    constexpr int kScaleBytes = kDesign.span_scale_bytes();
    return kScales + index * kScaleBytes;
  }
  __device__ uint32_t descriptor() const {
    return descriptor_address(shared_address(kFirst)) + index * (kBytes / kDescriptorUnit);
  }
};

// Run by all warps. The block synchronises afterwards.
template <Design kDesign>
__device__ __forceinline__ void initialise_rings(const LoopParams& params, int warp) {
  constexpr int kWarps = kDesign.threads() / 32;
  constexpr int kConsumerWarps = kDesign.shape.consumer_warps();
  constexpr int kSlots = kDesign.token_slots();
  constexpr bool kHasScales = kDesign.has_fp8_tokens();
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int i = warp; i < kSlots + params.layout.stages; i += kWarps) {
      const BarrierPair pair{
          i < kSlots ? kTokenBarriers + i * kPairBytes : kStageBarriers + (i - kSlots) * kPairBytes,
          0};
      ptx::mbarrier_init(pair.full(), i < kSlots ? 1 + 32 * kHasScales : params.w.arrivals());
      ptx::mbarrier_init(pair.empty(), kConsumerWarps * (i < kSlots && !kHasScales ? 1 : 32));
    }
    if (warp == kWarps - 1) ptx::mbarrier_init(partial_sums_barrier(), kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
}

template <Design kDesign>
__device__ __forceinline__ void load_codes_and_scales(const LoopParams& params,
                                                      const Place& place) {
  constexpr bool kTall = kDesign.shape.rows > kScaleTileRows;
  constexpr int kScaleK = kDesign.w.scale_cols;
  constexpr bool kHasGroups = kDesign.has_groups();
  WeightStage<kDesign> stage;
  const Ring ring{stage.kFirst, stage.kBytes, params.layout.stages};
  walk_tiles<true>(
      params, place, [] {},
      [&](const Tile& tile) {
        const TileLoader<kScaleK, kTall> loader(params.w, weights_of(params, tile),
                                                params.evict_weights, params.early_stages == 0);
        if constexpr (kHasGroups) {
          loader.load_grouped(params.groups, ring, stage, place);
        } else {
          loader.load_packed(ring, stage, place);
        }
      });
}

// Those past K are zeros.
__device__ __forceinline__ void gather_token_scales(const GemmProblem& problem,
                                                    const TokenTile& tokens, int span,
                                                    uint32_t to) {
  const Matrix& scales = problem.x.scales;
  const bool in_k = span < problem.x_scale_cols();
  const float* source = scales.at<float>(tokens.group, tokens.row + lane_index(), in_k ? span : 0);
  to += token_scale_offset(lane_index());
#pragma unroll 1
  for (int token = lane_index(); token < tokens.count; token += 32) {
    ptx::cp_async_4(to, source, in_k ? 4 : 0);
    to += 4 * 32;
    source += 32 * scales.row_stride;
  }
}

template <Design kDesign>
__device__ __forceinline__ void load_spans(const LoopParams& params, const Place& place) {
  constexpr int kLength = kDesign.span_k();
  constexpr int kCount = kStageK / kLength;
  constexpr bool kHasScales = kDesign.has_fp8_tokens();
  TokenSlot<kDesign> slot;
  walk_tiles<true>(
      params, place, [] {},
      [&](const Tile& tile) {
        const int box = box_for(params.x_box_rows, tile.tokens.count);
        const int bytes = params.x_box_rows[box] * kStageRowBytes;
        const int layer = layer_of(params.problem.x.codes, tile);
        ptx::prefetch_tensormap(params.x_maps[box]);
        ptx::griddepcontrol_wait();
#pragma unroll 1
        for (int span = place.k_begin * kCount; span < place.k_end * kCount;
             ++span, slot.advance()) {
          slot.barriers().wait_empty();
          if (ptx::elect_sync()) {
            const uint32_t full = slot.barriers().full();
            ptx::tma_load(shared_address(slot.offset()), params.x_maps[box],
                          {span * kLength, tile.tokens.row, layer}, full, ptx::createpolicy(false));
            ptx::mbarrier_arrive_expect_tx(full, bytes);
          }
          if constexpr (kHasScales) {
            gather_token_scales(params.problem, tile.tokens, span, shared_address(slot.scales()));
            ptx::cp_async_mbarrier_arrive_noinc(slot.barriers().full());
            __syncwarp();
          }
        }
      });
}

}  // namespace ng::sm90::w4
