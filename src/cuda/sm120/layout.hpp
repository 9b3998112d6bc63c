// The tiles of the SM120 kernel, and where their parts lie in shared memory.
#pragma once

#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::sm120 {

inline constexpr int kMaxSharedBytes = 99 * 1024;
inline constexpr int kStepK = 64;  // One instruction's.
inline constexpr int kSteps = 2;   // In a stage.
inline constexpr int kStageK = kSteps * kStepK;
inline constexpr int kRowBytes = kStageK / 2;
inline constexpr int kPieces = kRowBytes / 16;

// A stage holds the codes of the tile's rows of x and then of w, and then a word of scales for each
// step and each of those rows.
struct Tile {
  int tokens;
  int cols;
  int warps_down;
  int warps_across;
  int stages;

  constexpr int threads() const { return 32 * warps_down * warps_across; }
  constexpr int rows() const { return tokens + cols; }
  constexpr int stage_bytes() const { return rows() * (kRowBytes + 4 * kSteps); }
  constexpr int shared_bytes() const { return stages * stage_bytes(); }
  constexpr int scale_offset(int row, int step) const {
    return rows() * kRowBytes + 4 * (step * rows() + row);
  }
};

inline constexpr std::array<Tile, 2> kTiles{{{128, 128, 2, 4, 5}, {32, 32, 2, 2, 8}}};
static_assert(kTiles[0].shared_bytes() <= kMaxSharedBytes);
static_assert(kTiles[1].shared_bytes() <= kMaxSharedBytes);

// Of a row's 16-byte piece. The XOR puts one piece of eight neighbouring rows in eight bank groups.
NG_HOST_DEVICE constexpr int piece_offset(int row, int piece) {
  return row * kRowBytes + 16 * (piece ^ (row >> 1 & 3));
}

}  // namespace ng::sm120
