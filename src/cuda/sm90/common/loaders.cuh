// The warps that fill the ring of stages, in both loops. Each walks the block's tiles on its own,
// so a stage's loads are issued side by side, and the weights need not wait for the earlier grid.
//
// Each stays converged and elects a lane only to issue. A lone lane cannot sleep on a barrier while
// the rest of its warp waits for it, and its polling takes issue slots from the consumers.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/common/ring.cuh"

namespace ng::sm90 {

// A matrix that all groups share has one layer in its tensor map.
__device__ __forceinline__ int layer_of(const Matrix& matrix, const Tile& tile) {
  return matrix.group_stride == 0 ? 0 : tile.tokens.group;
}

template <Variant kVariant>
inline constexpr int kStageCols = kStageRowBytes / element_bytes(kVariant.recipe().w.dtype());

// Calls `visit` on each of the block's tiles. The first may come before the earlier grid is
// complete, and a visit to a tile from a list comes after, unless `is_early`. `prepare` runs once,
// before any of that.
template <bool kBatches = false, class Prepare, class Visit>
__device__ __forceinline__ void walk_tiles(const Params& params, const Place& place,
                                           Prepare&& prepare, Visit&& visit,
                                           bool is_early = false) {
  TileWalk<kBatches> walk(params.schedule, place);
  Tile tile;
  bool found = walk.next_plain(tile);
  prepare();
#pragma unroll 1
  do {
    if (found) {
      visit(tile);
    } else if (!is_early) {
      ptx::griddepcontrol_wait();
    }
    found = true;
  } while (walk.next(tile));
}

// The same, once the earlier grid is complete.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, const Place& place,
                                              ptx::Successor successor, Visit&& visit) {
  walk_tiles(
      params, place, [&] { ptx::follow_earlier_grid(successor); }, visit);
}

// What a loader asks for at each stage of a tile.
struct BoxRun {
  const CUtensorMap& map;
  int row;
  int layer;
  uint32_t offset;  // In the stage.
  uint32_t bytes;   // That this block gets, whoever asks.
  uint32_t ranks;   // A bit for each block that gets the box.
  uint64_t policy;
  int turn_mask = 0;  // This block asks for the stages whose number, so masked, is `turn`.
  int turn = 0;
};

// A loader's place in the ring. A turn of its loop must be shorter than a stage's time, which can
// be 300 cycles, so it keeps running addresses.
template <Variant kVariant>
class StageFiller {
 public:
  __device__ explicit StageFiller(const SharedLayout& layout)
      : stages_(layout.stages), left_(layout.stages), bytes_(Stage<kVariant>::bytes(layout)) {}

  __device__ __forceinline__ void load(const BoxRun& run, int begin, int end) {
    if (kVariant.streams() || (run.bytes > 0 && (run.ranks & (run.ranks - 1)) == 0)) {
      load_each<false>(run, begin, end);
    } else {
      load_each<true>(run, begin, end);
    }
  }

  __device__ __forceinline__ void wait_out_a_lap() {
#pragma unroll 1
    for (int i = 0; i < stages_; ++i, advance()) ptx::mbarrier_wait(full_ + 8, parity_);
  }

 private:
  template <bool kMulticast>
  __device__ __forceinline__ void load_each(const BoxRun& run, int begin, int end) {
#pragma unroll 1
    for (int block = begin; block < end; ++block, advance()) {
      const ptx::BoxCorner at{block * kStageCols<kVariant>, run.row, run.layer};
      ptx::mbarrier_wait(full_ + 8, parity_);
      if constexpr (!kMulticast) {
        if (ptx::elect_sync()) ptx::tma_load(data_ + run.offset, run.map, at, full_, run.policy);
      } else if ((block & run.turn_mask) == run.turn && ptx::elect_sync()) {
        ptx::tma_load_multicast(data_ + run.offset, run.map, at, full_, run.policy,
                                static_cast<uint16_t>(run.ranks));
      }
      if (ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(full_, run.bytes);
    }
  }

  __device__ __forceinline__ void advance() {
    const bool wraps = --left_ == 0;
    const int step = wraps ? 1 - stages_ : 1;
    full_ += step * kPairBytes;
    data_ += step * bytes_;
    parity_ ^= wraps;
    if (wraps) left_ = stages_;
  }

  const int stages_;
  int left_;
  const int bytes_;
  uint32_t full_ = shared_address(kStageBarriers);
  uint32_t data_ = shared_address(Stage<kVariant>::kRing);
  uint32_t parity_ = 1;  // Of the `empty` barrier.
};

inline constexpr int kNever = -1;

// Blocks that share weights each load a run of the rows for all.
template <Variant kVariant>
__device__ __forceinline__ void load_weights(const Params& params, const Place& place) {
  const Tuning& tuning = params.schedule.tuning;
  const int first_row = place.rank_m * (tuning.rows / params.schedule.cluster_m);
  ptx::prefetch_tensormap(params.w_map);

  StageFiller<kVariant> filler(params.layout);
  int early = params.early_stages;
  const auto prepare = [&] { await_barriers<kVariant>(params, 0); };
  const auto load = [&](const Tile& tile) {
    const bool exists = kVariant.streams() || tile.col < params.schedule.n;
    const BoxRun run{
        .map = params.w_map,
        .row = tile.col + first_row,
        .layer = params.w_layers ? tile.tokens.group : 0,
        .offset = static_cast<uint32_t>((kVariant.tokens + first_row) * kStageRowBytes),
        .bytes = static_cast<uint32_t>(exists ? tuning.rows * kStageRowBytes : 0),
        .ranks = place.w_ranks,
        .policy = ptx::createpolicy(params.evict_weights),
        .turn = exists ? 0 : kNever};
#pragma unroll 1
    for (int block = place.k_begin; block < place.k_end;) {
      if (early == 0) ptx::griddepcontrol_wait();
      const int end = early == 0 ? place.k_end : min(place.k_end, block + early);
      filler.load(run, block, end);
      early = max(0, early - (end - block));
      block = end;
    }
  };
  walk_tiles(params, place, prepare, load, params.early_list);

  // The block must outlive its peers' last arrivals on its barriers. These waits also bound those
  // of its own consumers.
  if constexpr (!kVariant.streams()) {
    ptx::griddepcontrol_wait();
    filler.wait_out_a_lap();
  }
}

// Blocks that share tokens take turns to load a stage for all.
template <Variant kVariant>
__device__ __forceinline__ void load_tokens(const Params& params, const Place& place) {
  StageFiller<kVariant> filler(params.layout);
  const auto prepare = [&] { await_barriers<kVariant>(params, 1); };
  walk_tiles(params, place, prepare, [&](const Tile& tile) {
    const bool exists = kVariant.streams() || tile.tokens.count > 0;
    const int box = box_for(params.x_box_rows, tile.tokens.count);
    const BoxRun run{
        .map = params.x_maps[box],
        .row = tile.tokens.row,
        .layer = params.x_layers ? tile.tokens.group : 0,
        .offset = 0,
        .bytes = static_cast<uint32_t>(exists ? params.x_box_rows[box] * kStageRowBytes : 0),
        .ranks = place.x_ranks,
        .policy = ptx::createpolicy(false),
        .turn_mask = params.schedule.tuning.cluster_n - 1,
        .turn = exists ? place.rank_n : kNever};
    if (ptx::elect_sync()) ptx::prefetch_tensormap(run.map);
    ptx::griddepcontrol_wait();
    filler.load(run, place.k_begin, place.k_end);
  });
}

}  // namespace ng::sm90
