// Which block computes which tile, and in what order.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.hpp"
#include "core/token_tile.hpp"
#include "cuda/sm90/layout.hpp"

namespace ng::sm90 {

// An item is one tile for each block of a cluster. Clusters take the items in turn, band by band: a
// band is a run of items along M, short enough for its tokens to stay in L2 while the weights pass.
struct Schedule {
  int m = 0;
  int k_blocks = 0;  // Stages in the whole of K.
  int tile_tokens = 0;
  int token_tiles = 0;  // An upper bound, if there is a list.
  int item_cols = 0;    // Items along N.
  bool halve_last_wave = false;
  Divisor band;
  Divisor band_items;
  Divisor clusters;
  Divisor cluster_size;
  Divisor cluster_m;
  Divisor tile_warps;  // The consumer warps that have work in a full tile.
  Tuning tuning;
  TokenTileList list;  // Absent from a dense product.
};

// A tile may lie outside the output, in a cluster at its edge. It then has no tokens, or a column
// past N, and its block still does its share of the cluster's loads.
struct Tile {
  TokenTile tokens;
  int col;
};

// A block's place in the grid.
struct Place {
  int cluster;
  int rank;
  int rank_m;
  int rank_n;
  int k_begin;
  int k_end;
};

constexpr Place place_of(const Schedule& schedule, int block) {
  const int rank = block % schedule.cluster_size;
  Place place{block / schedule.cluster_size, rank, 0, 0, 0, schedule.k_blocks};
  if (schedule.tuning.split > 1) {
    place.k_begin = schedule.k_blocks * rank / schedule.cluster_size;
    place.k_end = schedule.k_blocks * (rank + 1) / schedule.cluster_size;
  } else {
    place.rank_m = rank % schedule.cluster_m;
    place.rank_n = rank / schedule.cluster_m;
  }
  return place;
}

// Walks one block's tiles.
class TileWalk {
 public:
  constexpr TileWalk(const Schedule& schedule, const Place& place)
      : schedule_(schedule),
        place_(place),
        token_tiles_(schedule.list.size ? *schedule.list.size : schedule.token_tiles),
        item_rows_((token_tiles_ + schedule.tuning.cluster_m - 1) / schedule.cluster_m),
        whole_items_(item_rows_ * schedule.item_cols),
        index_(place.cluster) {
    // A last wave that would leave half the clusters idle runs as twice as many half-height tiles.
    if (!schedule.halve_last_wave) return;
    const int last_wave = whole_items_ % schedule.clusters;
    if (2 * last_wave <= schedule.clusters.value()) whole_items_ -= last_wave;
  }

  constexpr bool next(Tile& tile) {
    const int halves = index_ - whole_items_;
    const int item = halves < 0 ? index_ : whole_items_ + halves / 2;
    if (item >= item_rows_ * schedule_.item_cols) return false;
    index_ += schedule_.clusters.value();

    const int band_row = item / schedule_.band_items * schedule_.band.value();
    const int height = std::min(schedule_.band.value(), item_rows_ - band_row);
    const int within = item % schedule_.band_items;
    const int item_col =
        height == schedule_.band.value() ? within / schedule_.band : within / height;
    const int item_row = band_row + within - item_col * height;
    const Tuning& tuning = schedule_.tuning;
    tile.col = (item_col * tuning.cluster_n + place_.rank_n) * tuning.rows;
    tile.tokens = token_tile(item_row * tuning.cluster_m + place_.rank_m);

    if (halves >= 0) {
      const int half = schedule_.tile_tokens / 2;
      tile.tokens.row += halves % 2 * half;
      tile.tokens.count = std::clamp(tile.tokens.count - halves % 2 * half, 0, half);
    }
    return true;
  }

 private:
  constexpr TokenTile token_tile(int index) const {
    if (index >= token_tiles_) return {};
    if (schedule_.list.size) return schedule_.list.tiles[index];
    const int row = index * schedule_.tile_tokens;
    return {0, row, std::min(schedule_.tile_tokens, schedule_.m - row)};
  }

  const Schedule& schedule_;
  const Place& place_;
  int token_tiles_;
  int item_rows_;
  int whole_items_;
  int index_;
};

// How the units of a split tile are dealt to the blocks that add them up. A unit is one of the
// `pieces` into which a warp's sums are cut.
struct UnitDeal {
  const Divisor& warps;
  const Divisor& split;
  int units;

  constexpr UnitDeal(const Schedule& schedule, int pieces)
      : warps(schedule.tile_warps), split(schedule.cluster_size), units(warps.value() * pieces) {}

  constexpr int unit(int warp, int piece) const { return piece * warps.value() + warp; }
  constexpr int owner(int unit) const { return unit % split; }
  constexpr int owned_by(int rank) const { return (units + split.value() - 1 - rank) / split; }
  // Where `source` puts its partial sums in the owner's ring.
  constexpr int slot(int unit, int source) const { return unit - owner(unit) + source; }
};

// What a tuning makes of a problem.
struct Tiling {
  int64_t k_blocks;
  int64_t token_tiles;
  int64_t item_rows;
  int64_t item_cols;

  constexpr int64_t items() const { return item_rows * item_cols; }
};

Tiling tiling_of(const GemmProblem& problem, const Variant& variant, const Tuning& tuning);

// For a launch in which at most `capacity` clusters run at once.
Schedule make_schedule(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                       int capacity);

}  // namespace ng::sm90
