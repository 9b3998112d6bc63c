// How a balanced product shares out its last tiles, so that no SM idles in the last wave.
//
// The stages of those tiles are laid end to end, and each block takes an equal run of them, which
// the ends of tiles cut into pieces. The block with a tile's last piece adds the others' sums to
// its own. A block takes its pieces from last to first, so it hands over its only unfinished sums
// before it waits for any, and it waits only for blocks with lower numbers.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "core/divisor.hpp"

namespace ng::portable {

// Stages [first, end) of a tile.
struct Piece {
  int tile = 0;  // Among the shared ones.
  int first = 0;
  int end = 0;
  int earlier = 0;  // The tile's pieces before this one, which the blocks just before have.

  constexpr bool exists() const { return first < end; }
};

class Shares {
 public:
  constexpr Shares() = default;

  // Sharing out the last whole wave as well cuts no tile into more than two pieces. The stages of
  // two waves must number less than 2^31.
  constexpr Shares(int64_t tiles, int tile_stages, int blocks)
      : whole_waves_(tiles < blocks ? 0 : tiles / blocks - 1),
        stages_(static_cast<int>(tiles - whole_waves_ * blocks) * tile_stages),
        tile_stages_(tile_stages),
        share_(ceil_div(stages_, blocks)) {}

  // The tiles that each block takes whole, before its pieces.
  constexpr int64_t whole_waves() const { return whole_waves_; }

  // The stages in a block's run. The last blocks may have fewer.
  constexpr int share() const { return share_.value(); }

  constexpr Piece piece(int block, int index) const {
    const int first = block * share();
    const int end = stages_ - first < share() ? stages_ : first + share();
    const int tile = (end - 1) / tile_stages_ - index;
    if (tile < 0) return {};
    const int length = tile_stages_.value();
    const int start = tile * length;
    return {tile, first > start ? first - start : 0, end - start < length ? end - start : length,
            block - (first > start ? start / share_ : block)};
  }

 private:
  int64_t whole_waves_ = INT64_MAX;
  int stages_ = 0;
  Divisor tile_stages_;
  Divisor share_;
};

}  // namespace ng::portable
