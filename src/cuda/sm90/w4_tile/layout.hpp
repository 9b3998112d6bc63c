// The compiled variants of the NVFP4 tile loop, and where its data lie in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::nvfp4 {

struct Design {
  Variant shape;  // Sums are laid out, and added across a cluster, as in this stream variant.
  Format x;

  constexpr ng_dtype operand() const { return shape.recipe().w.dtype(); }
  // 16-bit tokens are read in place, so a thread needs one byte of every word of weights. NVFP4
  // tokens are first widened into the scratch, with K permuted so that a thread's weights are 32
  // consecutive bytes. That saves a third of the instructions.
  constexpr bool packed() const { return x.packed(); }

  // The loaders then fill a warpgroup, which gives up registers to the consumers.
  constexpr bool trades_registers() const { return shape.tokens * shape.consumers >= 512; }
  constexpr int threads() const {
    return 32 * (shape.consumer_warps() + (trades_registers() ? 4 : 2));
  }
  constexpr int loader_registers() const { return shape.consumers == 2 ? 40 : 32; }
  constexpr int consumer_registers() const {
    const int at_launch = 65536 / threads() / 8 * 8;
    return (at_launch + (at_launch - loader_registers()) / shape.consumers) / 8 * 8;
  }
  constexpr bool can_split() const { return shape.tokens * shape.rows <= 128 * 128; }
  // Whether NVFP4 tokens and weights may change roles, so that it is the weights that are widened.
  constexpr bool can_swap() const { return packed() && !can_split(); }

  // A slot of the tokens' ring is one span.
  constexpr int span_bytes() const { return shape.tokens * kStageRowBytes; }
  constexpr int token_slots() const {
    if (shape.tokens <= 96) return 8;
    return shape.tokens * shape.consumers >= 512 && shape.tokens > 128 ? 4 : 5;
  }

  // A stage of the weights' ring is their codes, and then their scales, in whole tiles.
  constexpr int code_bytes() const { return shape.rows * kStageRowBytes; }
  constexpr int stage_bytes() const {
    return code_bytes() + ceil_div(shape.rows, kScaleTileRows) * kScaleTileBytes;
  }

  // A warpgroup's output goes through a buffer, this many tokens at a time.
  constexpr int buffer_tokens() const {
    return shape.tokens > 192 ? shape.tokens / 2 : shape.tokens;
  }
  constexpr int buffer_bytes() const { return buffer_tokens() * kStageRowBytes; }
  // With the roles swapped, tokens are the output's columns, and the buffer is cut into boxes.
  constexpr int box_cols() const { return buffer_tokens() % 64 == 0 ? 64 : buffer_tokens(); }

  constexpr int token_ring() const { return ring_offset(shape); }
  constexpr int weight_ring() const { return token_ring() + token_slots() * span_bytes(); }
};

// FP16 scales take fewer instructions, so NVFP4 tokens become that.
constexpr Design design(Format x, int tokens, int rows) {
  return {stream(x == formats::kBf16 ? kBf16 : kFp16, tokens, rows), x};
}

// clang-format off
inline constexpr std::array kDesigns{
    design(formats::kNvfp4, 64, 128),
    design(formats::kNvfp4, 128, 128),
    design(formats::kNvfp4, 144, 128),
    design(formats::kNvfp4, 176, 128),
    design(formats::kNvfp4, 128, 256),
    design(formats::kBf16, 64, 128),
    design(formats::kBf16, 128, 128),
    design(formats::kBf16, 96, 192),
    design(formats::kBf16, 176, 192),
    design(formats::kBf16, 256, 128),
    design(formats::kF16, 64, 128),
    design(formats::kF16, 128, 128),
    design(formats::kF16, 256, 128),
};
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

}  // namespace ng::sm90::nvfp4
