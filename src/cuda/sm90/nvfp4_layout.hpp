// The compiled variants of the NVFP4 loop, and where its data lie in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/nvfp4.hpp"
#include "cuda/sm90/layout.hpp"

namespace ng::sm90::nvfp4 {

inline constexpr int kStageK = 2 * kStageRowBytes;          // Elements in a stage of weights.
inline constexpr int kStageScales = kStageK / kNvfp4Block;  // For each of its rows.
inline constexpr int kSpanK = kStageRowBytes / 2;           // 16-bit elements in a swizzle span.
inline constexpr int kSpans = kStageK / kSpanK;
inline constexpr int kMaxSlots = 12;  // Of either ring.

// How tokens reach shared memory, which settles the order of K within a stage.
enum class Feed : uint8_t {
  // By TMA, in K's own order, so that a thread needs one byte of every word of weights. NVFP4
  // tokens
  // are first widened into the scratch.
  kDirect,
  // Through the registers of four warps, which widen NVFP4 tokens and permute K so that a thread's
  // weights are 32 consecutive bytes. That saves a quarter of the instructions, and a launch.
  kPermuted,
};

struct Design {
  Variant shape;  // Sums are laid out, and added across a cluster, as in this stream variant.
  Feed feed;

  constexpr ng_dtype operand() const { return shape.recipe().operand; }
  constexpr bool permutes() const { return feed == Feed::kPermuted; }
  // Few NVFP4 tokens become FP16, whose weights take fewer instructions. For many, that is hidden.
  constexpr bool takes_packed() const {
    return operand() == (permutes() ? NG_FLOAT16 : NG_BFLOAT16);
  }
  constexpr int token_warps() const { return permutes() ? 4 : 1; }
  // The loaders then fill a warpgroup, which gives up registers to the consumers.
  constexpr bool trades_registers() const { return shape.tokens * shape.consumers >= 512; }
  constexpr int threads() const {
    return 32 * (shape.consumer_warps() + (trades_registers() ? 4 : 1 + token_warps()));
  }
  constexpr int blocks_per_sm() const { return shape.tokens <= 32 && shape.consumers <= 2 ? 2 : 1; }
  constexpr bool can_split() const { return shape.tokens * shape.rows <= 128 * 128; }
  constexpr bool can_stage_output() const { return shape.tokens >= kSlab; }

  // A slot of the tokens' ring is a whole stage if they are permuted, and else one span.
  constexpr int span_bytes() const { return shape.tokens * kStageRowBytes; }
  constexpr int spans_per_slot() const { return permutes() ? kSpans : 1; }
  constexpr int slot_bytes() const { return spans_per_slot() * span_bytes(); }
  constexpr int token_slots() const { return permutes() ? 4 : shape.tokens <= kSlab ? 8 : 5; }

  // A stage of the weights' ring is their codes, and then their scales, in whole tiles.
  constexpr int code_bytes() const { return shape.rows * kStageRowBytes; }
  constexpr int stage_bytes() const {
    return code_bytes() + round_up(shape.rows, 128) * kStageScales;
  }

  constexpr int token_ring() const { return ring_offset(shape); }
  constexpr int weight_ring() const { return token_ring() + token_slots() * slot_bytes(); }
};

constexpr Design direct(RecipeId recipe, int tokens, int rows) {
  return {stream(recipe, tokens, rows), Feed::kDirect};
}

constexpr Design permuted(RecipeId recipe, int rows) {
  return {stream(recipe, 16, rows), Feed::kPermuted};
}

// clang-format off
inline constexpr std::array kDesigns{
    permuted(kBf16, 64), permuted(kBf16, 128), permuted(kBf16, 256),
    direct(kBf16, 32, 128), direct(kBf16, 64, 128), direct(kBf16, 128, 128),
    direct(kBf16, 128, 192), direct(kBf16, 128, 256),
    permuted(kFp16, 64), permuted(kFp16, 128), permuted(kFp16, 256),
    direct(kFp16, 64, 128), direct(kFp16, 128, 128), direct(kFp16, 128, 256),
};
// clang-format on

// Unsplit, each warpgroup may have a span's worth of output buffer after the rings.
constexpr SharedLayout shared_layout(const Design& design, const Tuning& tuning) {
  const int end = design.weight_ring() + tuning.stages * design.stage_bytes();
  if (tuning.split == 1) {
    const int buffers =
        design.can_stage_output() ? design.shape.consumers * design.span_bytes() : 0;
    return {tuning.stages, design.stage_bytes(), end, end + buffers};
  }
  const SharedLayout sums =
      sm90::shared_layout(design.shape, {.rows = tuning.rows, .split = tuning.split});
  return {tuning.stages, design.stage_bytes(), sums.output, std::max(end, sums.total)};
}

// A stage's scales keep the order that they have in memory, as if the matrix were one stage wide.
// They are copied in pieces of 16 bytes, as many as there are rows in the layout's tiles.
class ScaleCopy {
 public:
  constexpr ScaleCopy(const GemmProblem& problem, int first_row)
      : problem_(problem),
        tile_rows_(scale_tile_rows(problem.w_scale_layout)),
        lead_(first_row & (tile_rows_ - 1)),
        first_row_(first_row - lead_) {}

  // For a tile of `rows` rows.
  constexpr int pieces(int rows) const {
    const int inside = std::min(lead_ + rows, static_cast<int>(problem_.n) - first_row_);
    return (inside + tile_rows_ - 1) & -tile_rows_;
  }

  // From the start of the group's scales.
  constexpr int64_t source(int piece, int stage) const {
    const int within = piece & (tile_rows_ - 1);
    return (first_row_ + piece - within) * problem_.w_scale.row_stride +
           (int64_t{stage} * tile_rows_ + within) * kStageScales;
  }

  // How many of the piece's bytes exist. It may be negative, or more than 16.
  constexpr int bytes(int piece, int stage) const {
    // A copy: given a reference to a host constant, nvcc silently drops the device code around it.
    const int cols = std::min(cols_from(stage), int{kStageScales});
    return (tile_rows_ > 1 ? (cols + 3) & -4 : cols) * tile_rows_ -
           (piece & (tile_rows_ - 1)) * kStageScales;
  }

  // Where the four scales of span `span` of the tile's row `row` land.
  constexpr int word_offset(int row, int span) const {
    return static_cast<int>(
        scale_offset(problem_.w_scale_layout, kStageScales, lead_ + row, 4 * span));
  }

 private:
  constexpr int cols_from(int stage) const {
    return static_cast<int>(problem_.k) / kNvfp4Block - stage * kStageScales;
  }

  const GemmProblem& problem_;
  int tile_rows_;
  int lead_;  // The rows of the first tile of scales that lie before ours.
  int first_row_;
};

// Clears the signs of four scales, and all of those after the first `count`, which may be NaN.
constexpr uint32_t scale_mask(int count) {
  return static_cast<uint32_t>(uint64_t{0x7F7F7F7F} >> (32 - 8 * std::clamp(count, 0, 4)));
}

// Lane q of a quad takes span q of a permuted stage. Word j of that span feeds steps 2j and 2j + 1,
// as four pairs of elements (r, r + 4). So one thread reads word j of each span of a token, and
// writes four chunks of 16 bytes, each with pair r of all four.
struct PermutedShare {
  int token;
  int word;

  // Eight lanes in a row write to different banks.
  constexpr explicit PermutedShare(int thread)
      : token(thread / 32 * 4 + thread / 2 % 4), word(thread / 8 % 4 * 2 + thread % 2) {}

  constexpr int first_k(int span) const { return span * kSpanK + 8 * word; }
  constexpr uint32_t chunk_offset(int span_bytes, int pair) const {
    return word / 2 * span_bytes + swizzled_offset(token, (word % 2 * 4 + pair) * 16);
  }
};

// Where `lane` of a warpgroup's warp points stmatrix, for the 16 tokens from `token` on.
constexpr uint32_t output_offset(int warp, int lane, int token) {
  return token * kStageRowBytes +
         swizzled_offset(lane / 16 * 8 + lane % 8, 2 * (warp * kWarpRows + lane / 8 % 2 * 8));
}

}  // namespace ng::sm90::nvfp4
