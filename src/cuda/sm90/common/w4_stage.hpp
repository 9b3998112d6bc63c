// A stage of a 4-bit operand in shared memory, which is the same in both 4-bit loops.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/common/decode/groups.hpp"
#include "cuda/common/decode/int4.hpp"
#include "cuda/common/decode/mxfp4.hpp"
#include "cuda/common/decode/nvfp4.hpp"
#include "cuda/ptx/bits.cuh"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90::w4 {

// What a variant multiplies. The tokens are 16-bit, FP8, or in the format of the weights.
struct Formats {
  Format w;
  Format x;

  constexpr bool packed() const { return x.packed(); }
  // Of the tensor cores. FP16 scales take fewer instructions.
  constexpr ng_dtype operand() const { return packed() ? NG_FLOAT16 : x.dtype(); }
  constexpr bool has_fp8_tokens() const { return x.bits() == 8; }
  constexpr bool folds_scale() const {
    return w == formats::kNvfp4 || (w == formats::kMxfp4 && x == formats::kBf16);
  }
  // Whether the size of a group and the type of a scale are known only at run time.
  constexpr bool has_groups() const { return w.scale_type == ScaleType::kHalf; }
};

template <auto kDesign>
using DecoderOf = decode::Decoder<ng_format(kDesign.w.id), kDesign.operand()>;

// What a variant's sums are too small by.
template <auto kDesign>
inline constexpr float kDeficitOf = DecoderOf<kDesign>::kDeficit*(kDesign.packed()
                                                                      ? DecoderOf<kDesign>::kDeficit
                                                                      : 1);

inline constexpr int kStageK = 2 * kStageRowBytes;  // Elements in a stage.
inline constexpr int kSpanK = kStageRowBytes / 2;   // 16-bit elements in a swizzle span.
inline constexpr int kSpans = kStageK / kSpanK;
inline constexpr int kRunK = 16;  // A scale covers a whole number of such runs.
inline constexpr int kStageRuns = kStageK / kRunK;
inline constexpr int kStageBlocks = kStageK / kSmallBlock;
inline constexpr int kMaxSlots = 12;  // Of any ring.

// Whatever their layout in memory, a stage's scales arrive in the 128x4 one, as if the matrix were
// one stage wide. A word is four scales of a row.
inline constexpr int kScaleTileRows = 128;
inline constexpr int kScaleWordsBytes = 4 * kScaleTileRows;  // One word of each row.
inline constexpr int kScaleTileBytes = kSpans * kScaleWordsBytes;

// What a stage has beside the codes of 128 rows of weights. Zero points follow the scales.
constexpr int scale_bytes(const Formats& taken) {
  return kScaleTileBytes + (taken.has_groups() ? kStageBlocks / 4 * kScaleWordsBytes : 0);
}

// Which of a row's scales in a stage, one for each `scale_k` elements, covers a run.
constexpr int scale_of_run(int scale_k, int run) { return run / (scale_k / kRunK); }

// Where a word of the tile's row `row` is, if the tile's first row lies at row `origin`.
constexpr int scale_word_offset(int origin, int row, int word) {
  const int line = (origin & (kScaleTileRows - 1)) + row;
  return (line >> 7) * kScaleTileBytes + word * kScaleWordsBytes + (line & 31) * 16 +
         (line >> 5 & 3) * 4;
}

// The scale of each of a span's four runs, from the word that has them.
NG_HOST_DEVICE uint32_t scales_of_span(int scale_k, int span, uint32_t word) {
  if (scale_k == kRunK) return word;
  uint32_t selector = 0;
  for (int i = 0; i < 4; ++i) selector |= scale_of_run(scale_k, 4 * span + i) % 4 << 4 * i;
  return ptx::prmt(word, 0, selector);
}

// Keeps `bits` of each of the first `count` of four scales. The others may be NaN.
constexpr uint32_t scale_mask(uint32_t bits, int count) {
  return static_cast<uint32_t>(uint64_t{bits} * 0x01010101 >> (32 - 8 * std::clamp(count, 0, 4)));
}

// The heights of the boxes in which the tiles of a matrix are loaded, in rising order. A tile takes
// the first that holds it, since TMA spends 8 ns on each row past the end. Only those of a list
// start anywhere, and so may bring rows of their neighbours, which reach no sum that is stored.
template <int kBoxes>
constexpr std::array<int16_t, kBoxes> box_heights(int rows, int tile_rows, bool listed) {
  const int whole = std::min(rows, tile_rows);
  std::array<int16_t, kBoxes> heights{};
  for (int i = 0; i < kBoxes; ++i) {
    const int shorter = listed ? tile_rows / 4 * (i + 1) : rows % tile_rows;
    heights[i] =
        static_cast<int16_t>(i + 1 < kBoxes && shorter > 0 ? std::min(shorter, whole) : whole);
  }
  return heights;
}

}  // namespace ng::sm90::w4
