// The three warps that fill the ring, in both loops. Each walks the block's tiles on its own, so a
// stage's loads are issued side by side, and the weights need not wait for the earlier grid.
//
// Each stays converged and elects a lane only to issue. A lone lane cannot sleep on a barrier while
// the rest of its warp waits for it, and its polling takes issue slots from the consumers.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/ring.cuh"

namespace ng::sm90 {

// A matrix that all groups share has one layer in its tensor map.
__device__ __forceinline__ int layer_of(const Matrix& matrix, const Tile& tile) {
  return matrix.group_stride == 0 ? 0 : tile.tokens.group;
}

template <Variant kVariant>
inline constexpr int kStageCols = kStageRowBytes / element_bytes(kVariant.recipe().operand);

// `ranks` has a bit for each block that gets the box.
template <Variant kVariant>
__device__ __forceinline__ void load_box(uint32_t destination, const CUtensorMap& map,
                                         ptx::BoxCorner at, uint32_t barrier, uint64_t policy,
                                         uint32_t ranks) {
  if (kVariant.streams() || (ranks & (ranks - 1)) == 0) {
    ptx::tma_load(destination, map, at, barrier, policy);
  } else {
    ptx::tma_load_multicast(destination, map, at, barrier, policy, static_cast<uint16_t>(ranks));
  }
}

// Blocks that share weights each load a run of the rows for all.
template <Variant kVariant>
__device__ __forceinline__ void load_weights(const Params& params, const Place& place) {
  const Tuning& tuning = params.schedule.tuning;
  const int first_row = place.rank_m * (tuning.rows / params.schedule.cluster_m);
  const uint32_t ranks = ((1U << tuning.cluster_m) - 1) << (place.rank_n * tuning.cluster_m);
  const uint64_t policy = ptx::createpolicy(params.evict_weights);
  ptx::prefetch_tensormap(params.w_map);
  if (params.schedule.list.size) ptx::griddepcontrol_wait();

  Stage<kVariant> stage(params.layout);
  int early = params.early_stages;
  Tile tile;
  for (TileWalk walk(params.schedule, place); walk.next(tile);) {
    const int layer = layer_of(params.problem.w, tile);
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block, stage.advance()) {
      if (early >= 0 && early-- == 0) ptx::griddepcontrol_wait();
      stage.barriers().wait_empty();
      if (ptx::elect_sync()) {
        const uint32_t full = stage.barriers().full();
        load_box<kVariant>(stage.w() + first_row * kStageRowBytes, params.w_map,
                           {block * kStageCols<kVariant>, tile.col + first_row, layer}, full,
                           policy, ranks);
        ptx::mbarrier_arrive_expect_tx(full, tuning.rows * kStageRowBytes);
      }
    }
  }

  // The block must outlive its peers' last arrivals on its barriers.
  if (tuning.cluster_m * tuning.cluster_n > 1) {
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int i = 0; i < params.layout.stages; ++i, stage.advance()) stage.barriers().wait_empty();
  }
}

// Calls `visit` on each of the block's tiles, once the earlier grid is complete.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, const Place& place,
                                              Visit&& visit) {
  if (params.schedule.list.size) ptx::griddepcontrol_wait();
  TileWalk walk(params.schedule, place);
  Tile tile;
  bool more = walk.next(tile);  // A dense product's walk reads no memory, so it can start early.
  ptx::follow_earlier_grid();
  for (; more; more = walk.next(tile)) visit(tile);
}

// The tile loop loads only the pieces of a tile that hold tokens, and blocks that share them each
// load a run of every piece's rows for all.
template <Variant kVariant>
__device__ __forceinline__ void load_tokens(const Params& params, const Place& place) {
  const Tuning& tuning = params.schedule.tuning;
  const int piece = params.x_box_rows * tuning.cluster_n;
  const int first_row = place.rank_n * params.x_box_rows;
  uint32_t ranks = 0;
#pragma unroll 1
  for (int n = 0; n < tuning.cluster_n; ++n) ranks |= 1U << (n * tuning.cluster_m + place.rank_m);
  const uint64_t policy = ptx::createpolicy(false);
  ptx::prefetch_tensormap(params.x_map);

  Stage<kVariant> stage(params.layout);
  for_each_tile(params, place, [&](const Tile& tile) {
    int rows = kVariant.streams() ? piece : 0;
#pragma unroll 1
    while (!kVariant.streams() && rows < tile.tokens.count) rows += piece;
    const int layer = layer_of(params.problem.x, tile);
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block, stage.advance()) {
      const uint32_t full = stage.barriers().full();
      const auto load = [&](int row) {
        if (!ptx::elect_sync()) return;
        load_box<kVariant>(stage.x() + row * kStageRowBytes, params.x_map,
                           {block * kStageCols<kVariant>, tile.tokens.row + row, layer}, full,
                           policy, ranks);
      };
      stage.barriers().wait_empty();
      if constexpr (kVariant.streams()) {
        load(0);
      } else {
#pragma unroll 1
        for (int row = first_row; row < rows; row += piece) load(row);
      }
      if (ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(full, rows * kStageRowBytes);
    }
  });
}

// Copies `count` scales for each of `stages`, a word at a time from `source(index, stage)`.
template <Variant kVariant, class Source>
__device__ __forceinline__ void copy_words(uint32_t destination, int count, int stages,
                                           Source&& source) {
  using Slot = ScaleSlot<kVariant>;
  const int stage = lane_index() % Slot::kStages;
#pragma unroll 1
  for (int first = 0; first < count; first += 32 / Slot::kStages) {
    const int index = first + lane_index() / Slot::kStages;
    if (index < count && stage < stages) {
      ptx::cp_async_4(destination + stage * Slot::kStageBytes + 4 * index, source(index, stage));
    }
  }
}

// Token scales in the layout that the quantiser gives them go four at a time.
template <Variant kVariant>
__device__ __forceinline__ void copy_token_scales(uint32_t destination, const Matrix& scales,
                                                  const TokenTile& tokens, int block, int stages) {
  const float* first = scales.at<float>(tokens.group, tokens.row, block);
  if (scales.row_stride != 1 || (reinterpret_cast<uintptr_t>(first) | scales.col_stride * 4) % 16) {
    return copy_words<kVariant>(destination, tokens.count, stages, [&](int token, int stage) {
      return first + scales.offset(0, token, stage);
    });
  }
  constexpr int kVectors = kVariant.tokens / 4;
#pragma unroll 1
  for (int done = 0; done < stages * kVectors; done += 32) {
    const int stage = (done + lane_index()) / kVectors;
    const int token = (done + lane_index()) % kVectors * 4;
    if (stage < stages && token < tokens.count) {
      ptx::cp_async_16(destination + stage * ScaleSlot<kVariant>::kStageBytes + 4 * token,
                       first + stage * scales.col_stride + token, 4 * min(4, tokens.count - token));
    }
  }
}

// cp.async takes any strides and any first token, which TMA would not. Its 32 arrivals keep shared
// memory busy for as many cycles, which is why a slot serves several stages.
template <Variant kVariant>
__device__ __forceinline__ void load_scales(const Params& params, const Place& place) {
  using Slot = ScaleSlot<kVariant>;
  constexpr int kStep = kVariant.w_scale_step();
  const GemmProblem& problem = params.problem;
  const int last_block = static_cast<int>(problem.w_scale_cols()) - 1;
  const int begin = kVariant.scales_stages() ? place.k_begin : 0;
  const int end = kVariant.scales_stages() ? place.k_end : 1;

  Slot slot;
  for_each_tile(params, place, [&](const Tile& tile) {
    const int rows = min(params.schedule.tuning.rows, static_cast<int>(problem.n) - tile.col);
#pragma unroll 1
    for (int block = begin; block < end; block += Slot::kStages, slot.advance()) {
      const int stages = min(Slot::kStages, end - block);
      const uint32_t destination = shared_address(slot.offset(0));
      slot.barriers().wait_empty();
#pragma unroll
      for (int part = 0; part < kVariant.recipe().parts; ++part) {
        copy_words<kVariant>(destination + w_scale_offset<kVariant>(part, 0), ceil_div(rows, kStep),
                             stages, [&](int run, int stage) {
                               const int row = tile.col + run * kStep;
                               // A last part that lies past K is all zeros, so any finite scale
                               // serves.
                               return problem.w_scale.at<float>(
                                   tile.tokens.group,
                                   kStep == 1 ? row : (row + problem.n_offset) / kScaleBlock,
                                   min(block + stage + part, last_block));
                             });
      }
      copy_token_scales<kVariant>(destination, problem.x_scale, tile.tokens, block, stages);
      ptx::cp_async_mbarrier_arrive_noinc(slot.barriers().full());
    }
  });
}

template <Variant kVariant>
__device__ __forceinline__ void run_loader(const Params& params, const Place& place, int loader) {
  if (loader == 0) {
    load_weights<kVariant>(params, place);
  } else if (loader == 1) {
    load_tokens<kVariant>(params, place);
  } else if constexpr (kVariant.scale_slots() > 0) {
    load_scales<kVariant>(params, place);
  }
}

}  // namespace ng::sm90
