// Which block of the dense loop computes which tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.hpp"
#include "cuda/sm90/common/schedule.hpp"
#include "cuda/sm90/dense/layout.hpp"

namespace ng::sm90::dense {

// Two blocks may share the loads of their weights or of their tokens. Both then have a tile of the
// output, so the tiles along that side must be even in number.
struct Cluster {
  uint8_t m = 1;
  uint8_t n = 1;

  constexpr int size() const { return m * n; }
};

inline constexpr Cluster kGatedCluster{1, 2};

// A tile's first token and first weight row.
struct Origin {
  int row;
  int col;
};

// An item is one tile for each block of a cluster. Clusters take the items in turn, band by band,
// as in schedule.hpp. A first load waits for all of this, so it is kept within a line of the
// constant cache.
struct Order {
  Divisor band_items;
  Divisor band;
  Divisor last_band;
  int items_before_last_band;
  int items;
  int16_t clusters;
  Cluster cluster;

  constexpr int first_item(int block) const { return block >> (cluster.size() - 1); }
  constexpr int rank(int block) const { return block & (cluster.size() - 1); }

  constexpr Origin origin(const Variant& variant, int item, int rank) const {
    const int band_index = item / band_items;
    const int within = item - band_index * band_items.value();
    const Divisor height = item < items_before_last_band ? band : last_band;
    const int col = within / height;
    const int row = band_index * band.value() + within - col * height.value();
    return {(row * cluster.m + (rank & (cluster.m - 1))) * variant.tokens,
            (col * cluster.n + (rank & (cluster.n - 1))) * variant.rows};
  }
};

// For a launch in which at most `capacity` clusters run at once.
constexpr Order order_of(const GemmProblem& problem, const Variant& variant, Cluster cluster,
                         int capacity) {
  const int item_tokens = variant.tokens * cluster.m;
  const auto rows = static_cast<int>(ceil_div(problem.m, item_tokens));
  const auto cols = static_cast<int>(ceil_div(problem.n, variant.rows * cluster.n));
  const int64_t bands =
      ceil_div(int64_t{rows} * item_tokens, band_tokens(ceil_div(problem.k, kStageRowBytes)));
  const auto band = static_cast<int>(ceil_div(rows, bands));
  const int rows_before_last = (rows - 1) / band * band;
  return {.band_items = Divisor(band * cols),
          .band = Divisor(band),
          .last_band = Divisor(rows - rows_before_last),
          .items_before_last_band = rows_before_last * cols,
          .items = rows * cols,
          .clusters = static_cast<int16_t>(std::min(rows * cols, capacity)),
          .cluster = cluster};
}

}  // namespace ng::sm90::dense
