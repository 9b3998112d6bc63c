// The three warps that fill the ring, in both loops. Each walks the block's tiles on its own, so a
// stage's loads are issued side by side, and the weights need not wait for the earlier grid.
#pragma once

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

// One thread. Blocks that share weights each load a run of the rows for all.
template <Variant kVariant>
__device__ __forceinline__ void load_weights(const Params& params, const Place& place) {
  const Tuning& tuning = params.schedule.tuning;
  const int first_row = place.rank_m * (tuning.rows / params.schedule.cluster_m);
  const uint32_t ranks = ((1U << tuning.cluster_m) - 1) << (place.rank_n * tuning.cluster_m);
  const uint64_t policy = ptx::createpolicy(params.evict_weights);
  ptx::prefetch_tensormap(params.w_map);
  if (params.schedule.list.size) ptx::griddepcontrol_wait();

  const TileWalk start(params.schedule, place);
  Tile tile;
  int ahead = params.early_stages + params.prefetch_stages;
  int skip = params.early_stages;
  for (TileWalk walk = start; ahead > 0 && walk.next(tile);) {
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end && ahead > 0; ++block, --ahead) {
      if (skip-- > 0) continue;
      ptx::tma_prefetch(params.w_map, {block * kStageCols<kVariant>, tile.col + first_row, 0});
    }
  }

  Stage<kVariant> stage{params.layout};
  int early = params.early_stages;
  for (TileWalk walk = start; walk.next(tile);) {
    const int layer = layer_of(params.problem.w, tile);
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block, stage.advance()) {
      if (early >= 0 && early-- == 0) ptx::griddepcontrol_wait();
      stage.wait_empty();
      ptx::mbarrier_arrive_expect_tx(stage.full(), tuning.rows * kStageRowBytes);
      load_box<kVariant>(stage.w() + first_row * kStageRowBytes, params.w_map,
                         {block * kStageCols<kVariant>, tile.col + first_row, layer}, stage.full(),
                         policy, ranks);
    }
  }

  // The block must outlive its peers' last arrivals on its barriers.
  if (tuning.cluster_m * tuning.cluster_n > 1) {
#pragma unroll 1
    for (int i = 0; i < params.layout.stages; ++i, stage.advance()) stage.wait_empty();
  }
}

// A dense product's walk reads no memory, so its set-up can precede the wait.
__device__ __forceinline__ bool first_tile(const Params& params, TileWalk& walk, Tile& tile) {
  const bool any = walk.next(tile);
  if (params.debug & 1) {
    ptx::griddepcontrol_wait();
  } else {
    ptx::follow_earlier_grid();
  }
  return any;
}

// Calls `visit` on each of the block's tiles, once the earlier grid is complete.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, const Place& place,
                                              Visit&& visit) {
  if (params.schedule.list.size) ptx::griddepcontrol_wait();
  TileWalk walk(params.schedule, place);
  Tile tile;
  for (bool more = first_tile(params, walk, tile); more; more = walk.next(tile)) visit(tile);
}

// One thread. The tile loop loads only the slabs that hold tokens, and blocks that share them each
// load a run of every slab's rows for all.
template <Variant kVariant>
__device__ __forceinline__ void load_tokens(const Params& params, const Place& place) {
  const Tuning& tuning = params.schedule.tuning;
  const int first_row = place.rank_n * params.x_box_rows;
  uint32_t ranks = 0;
  for (int n = 0; n < tuning.cluster_n; ++n) ranks |= 1U << (n * tuning.cluster_m + place.rank_m);
  const uint64_t policy = ptx::createpolicy(false);
  ptx::prefetch_tensormap(params.x_map);

  Stage<kVariant> stage{params.layout};
  for_each_tile(params, place, [&](const Tile& tile) {
    const int boxes = kVariant.streams() ? 1 : ceil_div(tile.tokens.count, kSlab);
    const int bytes = boxes * tuning.cluster_n * params.x_box_rows * kStageRowBytes;
    const int layer = layer_of(params.problem.x, tile);
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block, stage.advance()) {
      stage.wait_empty();
      ptx::mbarrier_arrive_expect_tx(stage.full(), bytes);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        const int row = box * kSlab + first_row;
        load_box<kVariant>(stage.x() + row * kStageRowBytes, params.x_map,
                           {block * kStageCols<kVariant>, tile.tokens.row + row, layer},
                           stage.full(), policy, ranks);
      }
    }
  });
}

// A whole warp. Word-sized copies take any strides and any first token, which TMA would not.
template <Variant kVariant>
__device__ __forceinline__ void load_scales(const Params& params, const Place& place) {
  constexpr int kStep = kVariant.w_scale_step();
  constexpr int kParts = kVariant.recipe().parts;
  const GemmProblem& problem = params.problem;
  const int lane = lane_index();
  const int last_block = static_cast<int>(problem.w_scale_cols()) - 1;

  Stage<kVariant> stage{params.layout};
  for_each_tile(params, place, [&](const Tile& tile) {
    const int group = tile.tokens.group;
    const int rows = min(params.schedule.tuning.rows, static_cast<int>(problem.n) - tile.col);
    const float* x_scales = problem.x_scale.at<float>(group, tile.tokens.row + lane, place.k_begin);
    const float* w_scales =
        problem.w_scale.at<float>(group, problem.w_scale_row(tile.col + lane * kStep), 0);
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end; ++block, stage.advance()) {
      stage.wait_empty();
      const uint32_t destination = shared_address(stage.scales());
      const float* source = x_scales;
#pragma unroll
      for (int token = 0; token < kVariant.tokens; token += 32) {
        if (token + lane < tile.tokens.count) {
          ptx::cp_async_word(destination + 4 * (token + lane), source);
        }
        source += 32 * problem.x_scale.row_stride;
      }
      x_scales += problem.x_scale.col_stride;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        // A last part that lies past K is all zeros, so any finite scale serves.
        source = w_scales + min(block + part, last_block) * problem.w_scale.col_stride;
#pragma unroll
        for (int row = 0; row < kVariant.rows; row += 32 * kStep) {
          if (row + lane * kStep < rows) {
            ptx::cp_async_word(destination + w_scale_offset<kVariant>(part, row) + 4 * lane, source);
          }
          source += 32 * problem.w_scale.row_stride;  // Repeats only under per-row scales.
        }
      }
      ptx::cp_async_mbarrier_arrive_noinc(stage.full());
    }
  });
}

template <Variant kVariant>
__device__ __forceinline__ void run_loader(const Params& params, int loader) {
  const Place place = place_of(params.schedule, blockIdx.x);
  if (loader == 0) {
    if (ptx::elect_sync()) load_weights<kVariant>(params, place);
  } else if (loader == 1) {
    if (ptx::elect_sync()) load_tokens<kVariant>(params, place);
  } else if (loader == 2) {
    if constexpr (kVariant.stages_scales()) load_scales<kVariant>(params, place);
  }
  __syncwarp();
}

}  // namespace ng::sm90
