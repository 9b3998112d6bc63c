// The dense loop's argument, and the warps that fill its rings.
//
// A stage's `full` barrier takes an arrival from each of its loaders, with the bytes, and its
// `empty` barrier one from every consumer warp of the cluster. A slot of weight scales is filled by
// the lanes of a warp and emptied at a named barrier, as in ring.cuh.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/common/ring.cuh"
#include "cuda/sm90/dense/order.hpp"

namespace ng::sm90::dense {

// A helper warp prefetches the map of its own number, and a loader uses it. The last two are for a
// last tile that is shorter, since a row past the end costs TMA more than a real one.
enum Map { kWeightMap, kTokenMap, kScaleMap, kOutputMap, kLastWeightMap, kLastTokenMap, kMaps };

struct Params {
  Order order;
  int k_blocks;
  int m;
  int n;
  bool early_weights;  // The first lap of them is loaded before the earlier grid ends.
  bool evict_weights;  // L2 drops them first.
  bool plain_output;   // No bias, alpha or addend.
  int ahead_bytes;     // Of each weight row of a first tile, which L2 is asked for at once.
  const uint8_t* w;
  int64_t w_stride;
  Matrix w_scales;
  Matrix x_scales;
  CUtensorMap maps[kMaps];
  Epilogue epilogue;
  // For a gated design.
  TilePair pair;
  bool shares_tokens;
  Gating gating;
};

Status make_params(const GemmProblem& problem, const Design& design, Cluster cluster,
                   const Launch& launch, Params& params);

inline cuda::Grid grid_of(const Design& design, const Order& order) {
  const int size = order.cluster.size();
  return {int64_t{order.clusters} * size, design.block_threads(), design.shared_bytes(), size};
}

// The blocks that share loads.
template <Design kDesign>
__device__ __forceinline__ int sharers_of(const Params& params) {
  if constexpr (kDesign.gated) {
    return params.shares_tokens ? 2 : 1;
  } else {
    return params.order.cluster.size();
  }
}

// The named barriers: one of a kind, or the first of one for each helper warp or slot.
enum NamedBarrier { kConsumersStart, kHelperStart, kSlotRead = kHelperStart + kHelperWarps };

using RingPosition = Position<0>;
using SlotPosition = Position<kSlotBarriers>;

constexpr int scale_box_width(int m, const Variant& variant) {
  return round_up(m < variant.tokens ? m : variant.tokens, 4);
}

template <Design kDesign>
__device__ __forceinline__ Origin origin_of(const Params& params, int item) {
  const int rank = params.order.rank(blockIdx.x);
  Origin tile = params.order.origin(kDesign, item, rank);
  if constexpr (kDesign.gated)
    tile.col = params.pair.weight_row(static_cast<unsigned>(tile.col) / (2 * kPairedRows), rank);
  return tile;
}

// Every block has a first tile.
template <Design kDesign, class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit&& visit) {
  const Order& order = params.order;
  int item = order.first_item(blockIdx.x);
#pragma unroll 1
  do {
    visit(origin_of<kDesign>(params, item));
    item += order.clusters;
  } while (item < order.items);
}

// Memory need not idle while the loaders start. The consumers call it.
inline constexpr int kAheadBytes = 4 * kStageRowBytes;
template <Design kDesign>
__device__ __forceinline__ void prefetch_weights(const Params& params) {
  if (params.ahead_bytes == 0) return;
  constexpr unsigned kTeam = kAheadBytes / kStageRowBytes;  // The threads of a row.
  const Origin tile = origin_of<kDesign>(params, params.order.first_item(blockIdx.x));
  const unsigned thread = threadIdx.x - 32 * kHelperWarps;
  const int col = thread % kTeam * kStageRowBytes;
  const int rows = col < params.ahead_bytes ? min(kDesign.rows, params.n - tile.col) : 0;
#pragma unroll
  for (int top = 0; top < kDesign.rows; top += 32 * kDesign.consumer_warps() / kTeam) {
    const int row = top + thread / kTeam;
    if (row < rows) ptx::prefetch_l2(params.w + (tile.col + row) * params.w_stride + col);
  }
  __syncwarp();
}

// Each helper warp calls it before it uses an mbarrier.
template <Design kDesign>
__device__ __forceinline__ void await_barriers(const Params& params, int helper) {
  if (params.order.cluster.size() > 1) ptx::cluster_sync_relaxed();
  ptx::bar_sync<kDesign.consumer_warps() + 1>(kHelperStart + helper);
}

// What a loader asks for at each stage of a tile.
struct Box {
  const CUtensorMap& map;
  ptx::BoxCorner at;  // In the first stage of the tile.
  ptx::BoxCorner step;
  uint32_t target;  // In the first stage of the ring.
  uint32_t pitch;
  uint32_t bytes;
  uint64_t policy;
};

// A turn of this loop must be shorter than a stage's time, which can be 200 cycles. Two blocks that
// share a box take turns to load it for both. A lap is as far as it runs ahead of the earlier grid.
template <Design kDesign, bool kShared>
__device__ __forceinline__ void load_boxes(Box box, int left, RingPosition& stage) {
#pragma unroll 1
  do {
    const BarrierPair barriers = stage.barriers();
    const uint32_t target = box.target + stage.index * box.pitch;
    barriers.wait_empty();
    if constexpr (!kShared) {
      if (ptx::elect_sync()) ptx::tma_load(target, box.map, box.at, barriers.full(), box.policy);
    } else if (((left ^ blockIdx.x) & 1) == 0 && ptx::elect_sync()) {
      ptx::tma_load_multicast(target, box.map, box.at, barriers.full(), box.policy, 0b11);
    }
    if (ptx::elect_sync()) ptx::mbarrier_arrive_expect_tx(barriers.full(), box.bytes);
    box.at.col += box.step.col;
    box.at.row += box.step.row;
    stage.advance(kDesign.stages());
    if (stage.index == 0) ptx::griddepcontrol_wait();
  } while (--left > 0);
}

template <Design kDesign>
__device__ __forceinline__ Box box_of(const Params& params, int loader, Origin tile,
                                      uint32_t base) {
  const bool weights = loader == kWeightMap;
  const bool scales = kDesign.scales_stages() && loader == kScaleMap;
  const int first = weights ? tile.col : tile.row;
  const int height = weights ? kDesign.rows : kDesign.tokens;
  const int rows = min((weights ? params.n : params.m) - first, height);
  const bool shorter = !scales && first > 0 && rows < height;
  const int in_stage = weights ? kDesign.tokens * kStageRowBytes : 0;
  // The scales' map has a row for each stage.
  return {.map = params.maps[loader + (shorter ? kLastWeightMap : 0)],
          .at = {scales ? first : 0, scales ? 0 : first, 0},
          .step = {scales ? 0 : kStageRowBytes, scales ? 1 : 0, 0},
          .target = base + (scales ? kDesign.x_scales() : kDesign.ring() + in_stage),
          .pitch = static_cast<uint32_t>(scales ? kDesign.x_scale_bytes() : kDesign.stage_bytes()),
          .bytes = static_cast<uint32_t>(scales ? 4 * scale_box_width(params.m, kDesign)
                                                : rows * kStageRowBytes),
          .policy = ptx::createpolicy(weights && params.evict_weights)};
}

// The loaders of the weights, the tokens and their scales all run this one piece of code.
template <Design kDesign>
__device__ __forceinline__ void load_stages(const Params& params, int loader) {
  RingPosition stage{.base = kept_base()};
  const Cluster cluster = params.order.cluster;
  const bool shares_tokens = kDesign.gated ? params.shares_tokens : cluster.n > 1;
  const bool shared = loader == kWeightMap ? cluster.m > 1 : loader == kTokenMap && shares_tokens;
  bool started = false;
  for_each_tile<kDesign>(params, [&](Origin tile) {
    const Box box = box_of<kDesign>(params, loader, tile, stage.base);
    if (!started) {
      await_barriers<kDesign>(params, loader);
      if (loader != kWeightMap || !params.early_weights) ptx::griddepcontrol_wait();
      started = true;
    }
    if (shared) {
      load_boxes<kDesign, true>(box, params.k_blocks, stage);
    } else {
      load_boxes<kDesign, false>(box, params.k_blocks, stage);
    }
  });

  // The block must outlive its peer's last arrivals on its barriers. These waits also bound those
  // of the other warps.
  ptx::griddepcontrol_wait();
#pragma unroll 1
  for (int i = 0; i < kDesign.stages(); ++i, stage.advance(kDesign.stages())) {
    stage.barriers().wait_empty();
  }
}

// The weights' scales may have any strides, so they come by cp.async.
template <Design kDesign>
__device__ __forceinline__ void load_slots(const Params& params) {
  SlotPosition slot;
  int unused = kSlots;
  const auto wait_read = [&] {
    if (unused == 0) ptx::bar_sync<kDesign.consumer_warps() + 1>(kSlotRead + slot.index);
    unused = max(unused - 1, 0);
  };
  for_each_tile<kDesign>(params, [&](Origin tile) {
    const auto scale_of = [&](int run, int block) {
      const unsigned row = min(tile.col + run * kDesign.run_rows(), params.n - 1);
      return params.w_scales.at<float>(0, row / kScaleBlock, block);
    };
    ptx::prefetch_l2(
        scale_of(lane_index() % 2 * (kDesign.runs() - 1), min(lane_index(), params.k_blocks - 1)));
    ptx::griddepcontrol_wait();
#pragma unroll 1
    for (int first = 0; first < params.k_blocks; first += kSlotStages, slot.advance(kSlots)) {
      const int block = min(first + lane_index(), params.k_blocks - 1);
      const uint32_t target = slot.base + kDesign.slots() + slot.index * kDesign.slot_bytes() +
                              lane_index() * kDesign.w_scale_bytes();
      wait_read();
#pragma unroll 1
      for (int run = 0; run < kDesign.runs(); ++run) {
        ptx::cp_async_4(target + 4 * run, scale_of(run, block));
      }
      ptx::cp_async_mbarrier_arrive_noinc(slot.barriers().full());
    }
  });
  // No barrier is left half complete.
#pragma unroll 1
  for (int i = 0; i < kSlots; ++i, slot.advance(kSlots)) wait_read();
}

template <Design kDesign>
__device__ __forceinline__ void run_helper(const Params& params, int warp) {
  if (ptx::elect_sync() && (kDesign.scales_stages() || warp != kScaleMap) &&
      (!kDesign.gated || warp != kOutputMap)) {
    ptx::prefetch_tensormap(params.maps[warp]);
  }
  if constexpr (kDesign.consumer_registers() > 0) ptx::setmaxnreg_dec<kDesign.helper_registers()>();
  if (warp >= kDesign.stage_loaders()) {
    await_barriers<kDesign>(params, warp);
    if constexpr (kDesign.scales_stages()) load_slots<kDesign>(params);
  } else {
    load_stages<kDesign>(params, warp);
  }
}

}  // namespace ng::sm90::dense
