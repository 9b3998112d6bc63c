// A stage of an NVFP4 operand in shared memory, which is the same in both NVFP4 loops.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/nvfp4.hpp"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90::nvfp4 {

inline constexpr int kStageK = 2 * kStageRowBytes;          // Elements in a stage.
inline constexpr int kStageScales = kStageK / kNvfp4Block;  // For each of its rows.
inline constexpr int kSpanK = kStageRowBytes / 2;           // 16-bit elements in a swizzle span.
inline constexpr int kSpans = kStageK / kSpanK;
inline constexpr int kMaxSlots = 12;  // Of any ring.

// Whatever their layout in memory, a stage's scales arrive in the 128x4 one, as if the matrix were
// one stage wide and began at the multiple of 128 rows at or before the tile.
inline constexpr int kScaleTileRows = 128;
inline constexpr int kScaleSpanBytes = 4 * kScaleTileRows;
inline constexpr int kScaleTileBytes = kSpans * kScaleSpanBytes;

// Where the four scales of a span of the tile's row `row` are.
constexpr int scale_word_offset(int first_row, int row, int span) {
  const int line = (first_row & (kScaleTileRows - 1)) + row;
  return (line >> 7) * kScaleTileBytes + span * kScaleSpanBytes + (line & 31) * 16 +
         (line >> 5 & 3) * 4;
}

// Clears the signs of four scales, and all of those after the first `count`, which may be NaN.
constexpr uint32_t scale_mask(int count) {
  return static_cast<uint32_t>(uint64_t{0x7F7F7F7F} >> (32 - 8 * std::clamp(count, 0, 4)));
}

}  // namespace ng::sm90::nvfp4
