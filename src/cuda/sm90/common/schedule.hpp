// Which block computes which tile, and in what order.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/divisor.hpp"
#include "core/token_tile.hpp"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90 {

// What a block's rank in its cluster gives it.
struct Share {
  int k_begin = 0;
  int k_end = 0;
  uint8_t rank_m = 0;
  uint8_t rank_n = 0;
  uint8_t w_ranks = 0;  // A bit for each block that has the same weights.
  uint8_t x_ranks = 0;  // Likewise, the same tokens.
};

// The items of a product with some number of token tiles.
struct Items {
  int token_tiles = 0;
  int rows = 0;
  int whole = 0;  // The rest run as twice as many half-height tiles.
};

// An item is one tile for each block of a cluster. Clusters take the items in turn, band by band: a
// band is a run of items along M, short enough for its tokens to stay in L2 while the weights pass.
struct Schedule {
  int m = 0;
  int n = 0;
  int k_blocks = 0;  // Stages in the whole of K.
  int tile_tokens = 0;
  int plain_items = 0;  // The first ones: whole, in the first band, and not from a list.
  int sharers = 1;      // Blocks of a cluster that share loads.
  Items items;          // An upper bound, if there is a list.
  int item_cols = 0;    // Items along N.
  bool halve_last_wave = false;
  Divisor band;
  Divisor band_items;
  Divisor clusters;
  Divisor cluster_size;
  Divisor cluster_m;
  int tile_warps = 0;   // The consumer warps that have work in a full tile.
  Tuning tuning;        // It ends the two lines of the constant cache that a first load waits for.
  TokenTileList list;   // Absent from a dense product.
  Divisor group_tiles;  // The token tiles of each group of a batch,
  Divisor group_cols;   // and `item_cols` again.
  Share shares[NG_MAX_CLUSTER];

  constexpr Items items_of(int token_tiles) const {
    const int rows = (token_tiles + tuning.cluster_m - 1) / cluster_m;
    const int count = rows * item_cols;
    // A last wave is halved if it would leave half the clusters idle.
    const int last_wave = halve_last_wave ? count % clusters : 0;
    return {token_tiles, rows, 2 * last_wave <= clusters.value() ? count - last_wave : count};
  }

  // Makes each group of a batch one band, and so every item plain for a TileWalk<true>.
  constexpr void take_groups_in_turn() {
    band = group_tiles;
    band_items = Divisor(band.value() * item_cols);
    plain_items = items.whole;
  }
};

// A tile may lie outside the output, in a cluster at its edge. It then has no tokens, or a column
// past N, and its block still does its share of the cluster's loads.
struct Tile {
  TokenTile tokens;
  int col;
};

// A block's place in the grid.
struct Place : Share {
  int cluster;
  int rank;
};

constexpr Place place_of(const Schedule& schedule, int block) {
  const int rank = block % schedule.cluster_size;
  return {schedule.shares[rank], block / schedule.cluster_size, rank};
}

// Walks one block's tiles. With `kBatches` a batch needs no list, clusters may only split K, and no
// wave is halved.
template <bool kBatches = false>
class TileWalk {
 public:
  constexpr TileWalk(const Schedule& schedule, const Place& place)
      : schedule_(schedule), place_(place), index_(place.cluster) {}

  // A short product waits for each instruction before its first load. This takes few, and reads no
  // list, but finds only a plain item's tile. If it fails, `next` has the first tile.
  constexpr bool next_plain(Tile& tile) {
    const bool plain = index_ < schedule_.plain_items;
    if constexpr (kBatches) {
      const int line = index_ / schedule_.band;
      tile = {batch_tokens(line / schedule_.group_cols, index_ % schedule_.band),
              first_col(line % schedule_.group_cols)};
    } else {
      tile = {dense_tokens(token_index(index_ % schedule_.band)),
              first_col(index_ / schedule_.band)};
    }
    index_ += plain ? schedule_.clusters.value() : 0;
    return plain;
  }

  constexpr bool next(Tile& tile) {
    if (index_ < schedule_.plain_items) return next_plain(tile);
    if (items_.token_tiles == kUnknown) {
      items_ = schedule_.list.size ? schedule_.items_of(*schedule_.list.size) : schedule_.items;
    }
    index_ += schedule_.clusters.value();
    return find(index_ - schedule_.clusters.value(), tile);
  }

 private:
  static constexpr int kUnknown = -1;

  // To [0, limit]. std::clamp's references would become loads on the device. Do not compare
  // the result with `limit`: ptxas 13.0 then takes the wrong branch.
  static constexpr int held(int value, int limit) {
    const int below = value < limit ? value : limit;
    return below > 0 ? below : 0;
  }

  constexpr bool find(int index, Tile& tile) const {
    const int halves = index - items_.whole;
    const int item = kBatches || halves < 0 ? index : items_.whole + halves / 2;
    if (item >= items_.rows * schedule_.item_cols) return false;

    const int band_row = item / schedule_.band_items * schedule_.band.value();
    const bool full = items_.rows - band_row >= schedule_.band.value();
    const int height = full ? schedule_.band.value() : items_.rows - band_row;
    const int within = item % schedule_.band_items;
    const int item_col = full ? within / schedule_.band : within / height;
    tile = {any_tokens(token_index(band_row + within - item_col * height)), first_col(item_col)};

    if (!kBatches && halves >= 0) {
      const int half = schedule_.tile_tokens / 2;
      tile.tokens.row += halves % 2 * half;
      tile.tokens.count = held(tile.tokens.count - halves % 2 * half, half);
    }
    return true;
  }

  constexpr int token_index(int item_row) const {
    return kBatches ? item_row : item_row * schedule_.tuning.cluster_m + place_.rank_m;
  }

  constexpr int first_col(int item_col) const {
    if constexpr (kBatches) return item_col * schedule_.tuning.rows;
    return (item_col * schedule_.tuning.cluster_n + place_.rank_n) * schedule_.tuning.rows;
  }

  constexpr TokenTile batch_tokens(int group, int index) const {
    const int row = index * schedule_.tile_tokens;
    const int left = schedule_.m - row;
    return {group, row, left < schedule_.tile_tokens ? left : schedule_.tile_tokens};
  }

  constexpr TokenTile dense_tokens(int index) const {
    if constexpr (kBatches) {
      return batch_tokens(index / schedule_.group_tiles, index % schedule_.group_tiles);
    }
    const int row = held(index, schedule_.items.token_tiles) * schedule_.tile_tokens;
    return {0, row, held(schedule_.m - row, schedule_.tile_tokens)};
  }

  constexpr TokenTile any_tokens(int index) const {
    if (index >= items_.token_tiles) return {};
    return schedule_.list.size ? schedule_.list.tiles[index] : dense_tokens(index);
  }

  const Schedule& schedule_;
  const Place& place_;
  Items items_{.token_tiles = kUnknown};
  int index_;
};

// Of a split tile, the block that adds up the sums of `warp`.
constexpr int owner_of(const Schedule& schedule, int warp) { return warp % schedule.cluster_size; }

// Where block `source` puts those sums in the owner's ring.
constexpr int inbox_slot(int warp, int owner, int source) { return warp - owner + source; }

// What a tuning makes of a problem.
struct Tiling {
  int64_t k_blocks;
  int64_t token_tiles;
  int64_t item_rows;
  int64_t item_cols;

  constexpr int64_t items() const { return item_rows * item_cols; }
};

Tiling tiling_of(const GemmProblem& problem, const Variant& variant, const Tuning& tuning);

// A band's tokens may take 8 MiB of L2. Under a long K they still number 2048, which makes a wave's
// patch of the output about square.
constexpr int64_t band_tokens(int64_t k_blocks) {
  return std::max<int64_t>(2048, (8 << 20) / (k_blocks * kStageRowBytes));
}

// The heights of the boxes in which tokens are loaded, in rising order. A tile takes the first that
// holds it: rows that a box brings in vain cost their time, and those past the end 8 ns each.
inline constexpr int kTokenBoxes = 4;
using BoxHeights = std::array<int16_t, kTokenBoxes>;

BoxHeights token_box_heights(const GemmProblem& problem, const Schedule& schedule);

constexpr int box_for(const BoxHeights& heights, int tokens) {
  return int{heights[0] < tokens} + int{heights[1] < tokens} + int{heights[2] < tokens};
}

// For a launch in which at most `capacity` clusters run at once.
Schedule make_schedule(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                       int capacity);

}  // namespace ng::sm90
