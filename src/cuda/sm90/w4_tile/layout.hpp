// The compiled variants of the 4-bit tile loop, and where its data lie in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::w4 {

// 16-bit tokens are read in place, so a thread needs one byte of every word of weights. Packed
// tokens are first widened into the scratch, with K permuted so that a thread's weights are 32
// consecutive bytes. That saves a third of the instructions.
struct Design : Formats {
  Variant shape;  // Sums are laid out, and added across a cluster, as in this stream variant.

  // The loaders then fill a warpgroup, which gives up registers to the consumers.
  constexpr bool trades_registers() const {
    return shape.tokens * shape.consumers >= (has_fp8_tokens() ? 256 : 512);
  }
  constexpr int threads() const {
    return 32 * (shape.consumer_warps() + (trades_registers() ? 4 : 2));
  }
  constexpr int loader_registers() const { return shape.consumers == 2 ? 40 : 32; }
  constexpr int consumer_registers() const {
    const int at_launch = 65536 / threads() / 8 * 8;
    return (at_launch + (at_launch - loader_registers()) / shape.consumers) / 8 * 8;
  }
  constexpr bool can_split() const { return shape.tokens * shape.rows <= 128 * 128; }
  // Whether packed tokens and weights may change roles, so that it is the weights that are widened.
  constexpr bool can_swap() const { return packed() && !can_split(); }

  // A slot of the tokens' ring is one span. The scales of FP8 ones follow the ring.
  constexpr int span_k() const { return kStageRowBytes / element_bytes(operand()); }
  constexpr int span_scale_bytes() const { return has_fp8_tokens() ? 4 * shape.tokens : 0; }
  constexpr int span_bytes() const { return shape.tokens * kStageRowBytes; }
  constexpr int token_slots() const {
    if (shape.tokens <= 96) return 8;
    return shape.tokens * shape.consumers >= 512 && shape.tokens > 128 ? 4 : 5;
  }

  // A stage of the weights' ring is their codes, and then their scales, in whole tiles.
  constexpr int code_bytes() const { return shape.rows * kStageRowBytes; }
  constexpr int stage_bytes() const {
    return code_bytes() + ceil_div(shape.rows, kScaleTileRows) * scale_bytes(*this);
  }

  // A warpgroup's output goes through a buffer, this many tokens at a time.
  constexpr int buffer_tokens() const {
    return shape.tokens > 192 ? shape.tokens / 2 : shape.tokens;
  }
  constexpr int buffer_bytes() const { return buffer_tokens() * kStageRowBytes; }
  // With the roles swapped, tokens are the output's columns, and the buffer is cut into boxes.
  constexpr int box_cols() const { return buffer_tokens() % 64 == 0 ? 64 : buffer_tokens(); }

  constexpr int token_ring() const { return ring_offset(shape); }
  constexpr int token_scales() const { return token_ring() + token_slots() * span_bytes(); }
  constexpr int weight_ring() const {
    return token_scales() + round_up(token_slots() * span_scale_bytes(), 1024);
  }
};

constexpr Design design(Formats taken, int tokens, int rows) {
  return {taken, stream(kBf16, tokens, rows)};
}

// clang-format off
inline constexpr auto kDesigns = [] {
  constexpr Formats kFp4{formats::kNvfp4, formats::kNvfp4};
  constexpr Formats kBrain{formats::kNvfp4, formats::kBf16};
  constexpr Formats kHalf{formats::kNvfp4, formats::kF16};
  constexpr Formats kMxBrain{formats::kMxfp4, formats::kBf16};
  constexpr Formats kMxHalf{formats::kMxfp4, formats::kF16};
  constexpr Formats kMxFp8{formats::kMxfp4, formats::kFp8Group};
  constexpr Formats kIntBrain{formats::kInt4, formats::kBf16};
  constexpr Formats kIntHalf{formats::kInt4, formats::kF16};
  return std::array{
      design(kFp4, 64, 128), design(kFp4, 128, 128), design(kFp4, 144, 128),
      design(kFp4, 176, 128), design(kFp4, 128, 256),
      design(kBrain, 64, 128), design(kBrain, 128, 128), design(kBrain, 96, 192),
      design(kBrain, 176, 192), design(kBrain, 256, 128),
      design(kHalf, 64, 128), design(kHalf, 128, 128), design(kHalf, 256, 128),
      design(kMxBrain, 64, 128), design(kMxBrain, 128, 128), design(kMxBrain, 256, 128),
      design(kMxHalf, 128, 128),
      design(kMxFp8, 16, 128), design(kMxFp8, 64, 128), design(kMxFp8, 128, 128),
      design(kIntBrain, 64, 128), design(kIntBrain, 128, 128),
      design(kIntHalf, 64, 128), design(kIntHalf, 128, 128),
  };
}();
// clang-format on

// Unsplit, the output buffers follow the rings.
constexpr SharedLayout shared_layout(const Design& design, const Tuning& tuning) {
  const int end = design.weight_ring() + tuning.stages * design.stage_bytes();
  if (tuning.split == 1) {
    const int buffers = design.shape.consumers * design.buffer_bytes();
    return {tuning.stages, design.stage_bytes(), end, end + buffers};
  }
  const SharedLayout sums =
      sm90::shared_layout(design.shape, {.rows = tuning.rows, .split = tuning.split});
  return {tuning.stages, design.stage_bytes(), sums.output, std::max(end, sums.total)};
}

// TMA clips a store at the output's edge, but not at a group's.
constexpr bool fills_box(const TokenTile& tokens, int tile_tokens, int m) {
  return tokens.count >= tile_tokens || tokens.row + tokens.count == m;
}

// Where a token's scale is among those of its span. A lane's four of every 16 are neighbours.
constexpr int token_scale_offset(int token) {
  return 4 * (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2);
}

// Byte `index` of each of four words.
NG_HOST_DEVICE uint32_t gather_bytes(const uint32_t (&words)[4], int index) {
  const uint32_t selector = 0x40 + 0x11 * index;
  return ptx::prmt(ptx::prmt(words[0], words[1], selector), ptx::prmt(words[2], words[3], selector),
                   0x5410);
}

// In a permuted stage, lane q of a quad takes span q. Word j of that span feeds steps 2j and 2j +
// 1, as four pairs of elements (r, r + 4). So this chunk of 16 bytes has pair r of word j of each
// span.
constexpr int permuted_chunk(int word, int pair) { return 4 * word + pair; }

// Where `lane` of a warpgroup's warp points stmatrix, for the 16 tokens from `token` on.
constexpr uint32_t output_offset(int warp, int lane, int token) {
  return token * kStageRowBytes +
         swizzled_offset(lane / 16 * 8 + lane % 8, 2 * (warp * kWarpRows + lane / 8 % 2 * 8));
}

// The same where the roles are swapped, and the matrices are not transposed.
constexpr uint32_t swapped_output_offset(int box_cols, int warp, int lane, int token) {
  return buffer_offset(box_cols, warp * kWarpRows + lane % 16, token + lane / 16 * 8);
}

}  // namespace ng::sm90::w4
