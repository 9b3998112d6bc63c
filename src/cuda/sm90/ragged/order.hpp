// The order in which the ragged loop's clusters take their work.
//
// An item is a tile of the list, by as many tiles along N as a cluster has blocks. Items go band by
// band, and down each band's columns. A band is a few tiles of one group, which share weights.
#pragma once

#include "core/token_tile.hpp"
#include "cuda/sm90/ragged/layout.hpp"

namespace ng::sm90::ragged {

// A warp looks at this many tiles of the list at once. No band crosses a multiple of it.
inline constexpr int kWindow = 32;

struct Band {
  int first;
  int height;
};

// The band of tile `index`, whose group has the tiles [begin, end) of the window.
constexpr Band band_of(int index, int begin, int end, int max_height) {
  if (end - begin <= max_height) return {begin, end - begin};
  const int height = ceil_div(end - begin, ceil_div(end - begin, max_height));
  const int first = index - (index - begin) % height;
  return {first, end - first < height ? end - first : height};
}

// Drawing a ticket takes longer than a tile of a short K, so one is then good for several items.
constexpr int run_length(int k_blocks) {
  return k_blocks < kSlotStages ? kSlotStages / k_blocks : 1;
}

// Clusters draw tickets: first for runs of items, then for single ones. The last items have two
// each, one for either half of the tokens, so that all finish within half a tile's time.
class Tickets {
 public:
  constexpr Tickets(int items, int halved, int run)
      : run_(run),
        runs_(run > 1 && items > 2 * halved * run ? items / run - 2 * halved : 0),
        whole_((items > halved ? items - halved : 0) - runs_ * (run - 1)),
        count_(2 * (items - runs_ * (run - 1)) - whole_) {}

  constexpr int count() const { return count_; }
  constexpr int items(int ticket) const { return ticket < runs_ ? run_ : 1; }
  constexpr int item(int ticket) const {
    if (ticket < runs_) return ticket * run_;
    return runs_ * (run_ - 1) + (ticket < whole_ ? ticket : whole_ + (ticket - whole_) / 2);
  }

  // A tile of two slabs waits for its weights, so halving it gains nothing. Its second ticket has
  // no tokens.
  constexpr TokenTile share(int ticket, const TokenTile& tile) const {
    constexpr int kHalf = kVariant.tokens / 2;
    if (ticket < whole_) return tile;
    const int first = tile.count < kHalf ? tile.count : kHalf;
    if ((ticket - whole_) % 2 == 0) return {tile.group, tile.row, first};
    return {tile.group, tile.row + first, tile.count - first};
  }

 private:
  int run_;
  int runs_;
  int whole_;
  int count_;
};

}  // namespace ng::sm90::ragged
