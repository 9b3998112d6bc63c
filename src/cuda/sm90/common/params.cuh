// The one argument of both loops.
#pragma once

#include "core/gemm_problem.hpp"
#include "cuda/common/with_index.hpp"
#include "cuda/launch.cuh"
#include "cuda/sm90/common/schedule.hpp"
#include "cuda/sm90/common/tensor_map.cuh"

namespace ng::sm90 {

struct Params {
  CUtensorMap w_map;
  CUtensorMap x_maps[kTokenBoxes];  // One for each of `x_box_rows`.
  CUtensorMap out_map;              // Set if `stores_by_tma` is.
  Schedule schedule;
  SharedLayout layout;
  BoxHeights x_box_rows;
  int early_stages;  // Of weights, loaded before the earlier grid ends.
  bool early_list;   // The list of tiles is complete by then too.
  // Whether each group has a layer of its own in the map. `layer_of` would make the first load wait
  // for another line of the constant cache.
  bool w_layers;
  bool x_layers;
  bool evict_weights;  // L2 drops them first.
  bool staged_output;  // 16-bit rows of whole 16-byte vectors, and no addend.
  bool plain_output;   // That, and no bias or alpha.
  bool stores_by_tma;  // Tile: a staged output, and blocks with several tiles.
  bool zeroes_rows;    // Tile: the storing warp fills those of no group, beside the product.
  bool paired_output;  // Neighbouring columns can be stored together.
  GemmProblem problem;

  Status encode_x_maps(int64_t k, int box_cols) {
    const Extents extents{problem.grouping.groups, problem.m, k};
    for (int box = 0; box < kTokenBoxes; ++box) {
      if (box_for(x_box_rows, x_box_rows[box]) != box) continue;
      NG_TRY(encode_tensor_map(problem.x.codes, extents, x_box_rows[box], box_cols, x_maps[box]));
    }
    return {};
  }

  cuda::Grid grid(int threads) const {
    const int cluster = schedule.cluster_size.value();
    return {int64_t{schedule.clusters.value()} * cluster, threads, layout.total, cluster};
  }
};

// Calls `start(index, grid)`, which is compiled only for the variants of kLoop.
template <Loop kLoop, class Start>
Status with_variant(size_t variant, const Params& params, const Start& start) {
  return cuda::with_index<kVariants.size()>(variant, [&](auto index) -> Status {
    if constexpr (kVariants[index].loop == kLoop) {
      return start(index, params.grid(kVariants[index].threads()));
    } else {
      return runtime_error("variant %zu belongs to the other loop", variant);
    }
  });
}

// `variant` indexes kVariants.
Status launch_stream(size_t variant, const Params& params, const Launch& launch);
Status launch_tile(size_t variant, const Params& params, const Launch& launch);

}  // namespace ng::sm90
