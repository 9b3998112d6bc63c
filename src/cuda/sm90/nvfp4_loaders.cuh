// The warps that fill the NVFP4 loop's two rings: one of weights with their scales, one of tokens.
//
// A stage of weights is full after TMA's arrival and bytes, and an arrival from each lane that
// copies scales. A slot of tokens takes an arrival from each warp that fills it. Every consumer
// warp arrives to empty either.
#pragma once

#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/nvfp4_params.cuh"
#include "cuda/sm90/nvfp4_widen.hpp"

namespace ng::sm90::nvfp4 {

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
  static constexpr int kBytes = kDesign.slot_bytes();
  static constexpr int kSlots = kDesign.token_slots();
  static_assert(kSlots <= kMaxSlots && kTokenBarriers + kMaxSlots * kPairBytes <= kFirst);

  __device__ void advance() { Position::advance(kSlots); }
  __device__ int offset() const { return kFirst + index * kBytes; }
  __device__ uint32_t descriptor() const {
    return descriptor_address(shared_address(kFirst)) + index * (kBytes / kDescriptorUnit);
  }
};

// Run by all warps. The block synchronises afterwards.
template <Design kDesign>
__device__ __forceinline__ void initialise_rings(const LoopParams& params, int warp) {
  constexpr int kWarps = kDesign.threads() / 32;
  constexpr int kConsumerWarps = kDesign.shape.consumer_warps();
  constexpr int kTokenWarps = kDesign.token_warps();
  constexpr int kSlots = kDesign.token_slots();
  if (ptx::elect_sync()) {
#pragma unroll 1
    for (int i = warp; i < kSlots + params.layout.stages; i += kWarps) {
      const BarrierPair pair{
          i < kSlots ? kTokenBarriers + i * kPairBytes : kStageBarriers + (i - kSlots) * kPairBytes,
          0};
      ptx::mbarrier_init(pair.full(), i < kSlots ? kTokenWarps : 1 + 32);
      ptx::mbarrier_init(pair.empty(), kConsumerWarps);
    }
    if (warp == kWarps - 1) ptx::mbarrier_init(partial_sums_barrier(), kConsumerWarps);
    ptx::fence_mbarrier_init();
  }
  __syncwarp();
}

// Whatever is not copied is masked by the consumers, or reaches only sums that are never stored.
__device__ __forceinline__ void copy_scales(const LoopParams& params, const Tile& tile, int block,
                                            uint32_t destination) {
  const ScaleCopy copy(params.problem, tile.col);
  const uint8_t* scales = params.problem.w_scale.at<uint8_t>(tile.tokens.group, 0, 0);
  const int pieces = copy.pieces(params.schedule.tuning.rows);
#pragma unroll 1
  for (int first = 0; first < pieces; first += 32) {
    const int piece = first + lane_index();
    const uint8_t* source = scales + copy.source(piece, block);
    const int bytes = piece < pieces ? copy.bytes(piece, block) : 0;
    if (params.scale_vectors) {
      if (bytes > 0) ptx::cp_async_16(destination + 16 * piece, source, min(bytes, 16));
      continue;
    }
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      if (bytes > i) ptx::cp_async_4(destination + 16 * piece + i, source + i, min(bytes - i, 4));
    }
  }
}

template <Design kDesign>
__device__ __forceinline__ void load_codes_and_scales(const LoopParams& params,
                                                      const Place& place) {
  using Stage = WeightStage<kDesign>;
  const uint64_t policy = ptx::createpolicy(params.evict_weights);
  ptx::prefetch_tensormap(params.w_map);
  if (params.schedule.list.size) ptx::griddepcontrol_wait();

  Stage stage;
  int early = params.early_stages;
  Tile tile;
  for (TileWalk walk(params.schedule, place); walk.next(tile);) {
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block) {
      if (early >= 0 && early-- == 0) ptx::griddepcontrol_wait();
      const uint32_t full = stage.barriers().full();
      stage.barriers().wait_empty();
      if (ptx::elect_sync()) {
        ptx::tma_load(shared_address(stage.codes()), params.w_map,
                      {block * kStageRowBytes, tile.col, layer_of(params.problem.w, tile)}, full,
                      policy);
        ptx::mbarrier_arrive_expect_tx(full, Stage::kCodeBytes);
      }
      copy_scales(params, tile, block, shared_address(stage.scales()));
      ptx::cp_async_mbarrier_arrive_noinc(full);
      stage.advance(params.layout.stages);
    }
  }
}

template <Design kDesign>
__device__ __forceinline__ void load_direct_tokens(const LoopParams& params, const Place& place) {
  const uint64_t policy = ptx::createpolicy(false);
  ptx::prefetch_tensormap(params.x_map);
  TokenSlot<kDesign> slot;
  for_each_tile(params, place, [&](const Tile& tile) {
#pragma unroll 1
    for (int span = place.k_begin * kSpans; span < place.k_end * kSpans; ++span, slot.advance()) {
      slot.barriers().wait_empty();
      if (ptx::elect_sync()) {
        const uint32_t full = slot.barriers().full();
        ptx::tma_load(shared_address(slot.offset()), params.x_map,
                      {span * kSpanK, tile.tokens.row, layer_of(params.problem.x, tile)}, full,
                      policy);
        ptx::mbarrier_arrive_expect_tx(full, params.x_box_rows * kStageRowBytes);
      }
    }
  });
}

// A row of 16-bit tokens, read eight elements at a time.
class WideRow {
 public:
  static constexpr int kStagesInFlight = 2;
  struct Word {
    uint32_t pairs[4];

    __device__ uint32_t pair(int index) const { return pair_apart(pairs, index); }
  };

  __device__ WideRow(const GemmProblem& problem, int group, int row, int first_k)
      : first_(problem.x.at<uint16_t>(group, row, first_k)) {}

  __device__ Word read(int span) const {
    const uint4 word = *reinterpret_cast<const uint4*>(first_ + span * kSpanK);
    return {{word.x, word.y, word.z, word.w}};
  }
  __device__ void advance(int spans) { first_ += spans * kSpanK; }

 private:
  const uint16_t* first_;
};

// The same for NVFP4 tokens, which become FP16.
class PackedRow {
 public:
  static constexpr int kStagesInFlight = 4;
  struct Word {
    uint32_t codes;
    uint32_t scale;

    __device__ uint32_t pair(int index) const {
      return apply_scale<NG_FLOAT16>(widen_apart<NG_FLOAT16>(codes, index),
                                     widen_scales<NG_FLOAT16>(scale & 0x7F), 0);
    }
  };

  __device__ PackedRow(const GemmProblem& problem, int group, int row, int first_k)
      : codes_(problem.x.at<uint8_t>(group, row, first_k >> 1)),
        scale_(scale_address(problem.x_scale, problem.x_scale_layout, group, row,
                             first_k / kNvfp4Block)),
        scale_step_(4 * scale_tile_rows(problem.x_scale_layout)) {}

  __device__ Word read(int span) const {
    return {*reinterpret_cast<const uint32_t*>(codes_ + span * kSpanK / 2),
            scale_[span * scale_step_]};
  }
  __device__ void advance(int spans) {
    codes_ += spans * kSpanK / 2;
    scale_ += spans * scale_step_;
  }

 private:
  const uint8_t* codes_;
  const uint8_t* scale_;
  int scale_step_;
};

// A token past the tile's last is left as it is, since it reaches only sums that are never stored.
template <Design kDesign, class Row>
__device__ __forceinline__ void permute_tokens(const LoopParams& params, const Place& place,
                                               int thread) {
  constexpr int kStages = Row::kStagesInFlight;
  constexpr int kSpanBytes = kDesign.span_bytes();
  const PermutedShare share(thread);
  const int first_k = place.k_begin * kStageK + share.first_k(0);
  const int end_k = min(place.k_end * kStageK, static_cast<int>(params.problem.k));
  TokenSlot<kDesign> slot;
  for_each_tile(params, place, [&](const Tile& tile) {
    const bool live = share.token < tile.tokens.count;
    Row row(params.problem, tile.tokens.group, tile.tokens.row + share.token, first_k);
    int spans = live ? (end_k - first_k + kSpanK - 1) / kSpanK : 0;
#pragma unroll 1
    for (int left = place.k_end - place.k_begin; left > 0; left -= kStages) {
      typename Row::Word words[kStages * kSpans] = {};
#pragma unroll
      for (int i = 0; i < kStages * kSpans; ++i) {
        if (i < spans) words[i] = row.read(i);
      }
      row.advance(kStages * kSpans);
      spans -= kStages * kSpans;
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (stage >= left) break;
        slot.barriers().wait_empty();
        if (live) {
          const auto* four = words + stage * kSpans;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            *reinterpret_cast<uint4*>(shared_memory + slot.offset() +
                                      share.chunk_offset(kSpanBytes, i)) = {
                four[0].pair(i), four[1].pair(i), four[2].pair(i), four[3].pair(i)};
          }
          ptx::fence_proxy_async();
        }
        arrive_as_warp(slot.barriers().full());
        slot.advance();
      }
    }
  });
}

template <Design kDesign>
__device__ __forceinline__ void fill_rings(const LoopParams& params, const Place& place,
                                           int loader) {
  constexpr int kTokenWarps = kDesign.token_warps();
  constexpr bool kTakesPacked = kDesign.takes_packed();
  if (loader == kTokenWarps) {
    load_codes_and_scales<kDesign>(params, place);
  } else if constexpr (!kDesign.permutes()) {
    if (loader == 0) load_direct_tokens<kDesign>(params, place);
  } else if (kTakesPacked && params.problem.x.dtype == NG_UINT8) {
    permute_tokens<kDesign, PackedRow>(params, place, 32 * loader + lane_index());
  } else {
    permute_tokens<kDesign, WideRow>(params, place, 32 * loader + lane_index());
  }
}

}  // namespace ng::sm90::nvfp4
