// The compiled variants of the pipelined GEMM, their shared memory, and which thread touches what.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::portable {

// The K that a warp multiplies between two additions to its FP32 sums. No scale of a block changes
// within it, even in a shard, and the NVFP4 scales of a row fill one word.
inline constexpr int kSlab = 64;
inline constexpr int kMaxStages = 6;
inline constexpr int kHeaderBytes = 128;  // Of shared memory, before the stages.

// What the weights are, and what the tensor cores multiply.
enum class Recipe : uint8_t { kE4m3AsF16, kE4m3, kF16, kBf16, kNvfp4AsF16, kNvfp4AsBf16 };
inline constexpr int kRecipeCount = 6;

// A warp multiplies this many rows of w by all of a tile's tokens, so each weight is widened once.
inline constexpr int kWarpRows = 32;

// A block's tile of `tokens` rows of x by `rows` rows of w. Where it has more warps than its rows
// need, they take turns along K.
struct TileShape {
  int tokens;
  int rows;
  int warps;
  int max_slabs;      // That a warp has in one stage.
  int blocks_per_sm;  // That the registers allow.
  // A warp skips the groups of tokens that the tile lacks. The branches also keep ptxas from
  // starting so many products at once that it spills.
  int token_group;
};

inline constexpr std::array<TileShape, 4> kShapes{{
    {16, 32, 8, 1, 2, 8},
    {16, 128, 4, 4, 4, 8},
    {64, 128, 4, 2, 2, 32},
    {128, 256, 8, 1, 1, 32},
}};

// A byte in a stage's slab of an operand.
struct Place {
  int row;
  int byte;
};

// One operand's part of a stage: slab after slab, each of them row after row.
struct OperandLayout {
  int bits;
  int rows;
  int slabs;

  constexpr int row_bytes() const { return kSlab * bits / 8; }
  // Where the copies of 128 bytes fall into several slabs, the padding gives each its own banks.
  constexpr int slab_bytes() const {
    return rows * row_bytes() + std::max(row_bytes(), 128 / slabs) % 128;
  }
  constexpr int bytes() const { return round_up(slabs * slab_bytes(), 128); }
  constexpr int row_chunks() const { return slabs * row_bytes() / 16; }

  // The XOR spreads a column of 16 bytes over all banks. It repeats every eight rows.
  constexpr int offset(int slab, Place at) const {
    const int swizzle = at.row * row_bytes() / 128 % (row_bytes() / 16) * 16;
    return slab * slab_bytes() + at.row * row_bytes() + (at.byte ^ swizzle);
  }

  constexpr int chunk_offset(int row, int chunk) const {
    return offset(chunk * 16 / row_bytes(), {row, chunk * 16 % row_bytes()});
  }
};

// Where a lane points ldmatrix.x4 for the A operand of an mma, the `step`th of its slab.
constexpr Place a_fragment_source(int lane, int step) {
  return {lane % 16, step * 32 + lane / 16 * 16};
}

// Likewise for the B operands of steps 2 * half and the next.
constexpr Place b_fragment_source(int lane, int half) {
  return {lane % 8, half * 64 + lane / 8 * 16};
}

// Where operands are widened, a lane takes 16 consecutive elements of each row, four to a step.
// That is not the order in which the mma counts K, but it is the same one for both operands.
constexpr Place run_source(int lane, int bits) { return {lane / 4, lane % 4 * 2 * bits}; }

// The row of w and the token, within a fragment of 16 by 8, of a lane's sum `index`.
constexpr int sum_row(int lane, int index) { return lane / 4 + index / 2 * 8; }
constexpr int sum_token(int lane, int index) { return lane % 4 * 2 + index % 2; }

struct WarpPlace {
  int row;
  int way;  // Its turn along K.
};

struct Variant : TileShape {
  Recipe recipe;

  constexpr bool fp8() const { return recipe == Recipe::kE4m3AsF16 || recipe == Recipe::kE4m3; }
  constexpr bool nvfp4() const {
    return recipe == Recipe::kNvfp4AsF16 || recipe == Recipe::kNvfp4AsBf16;
  }
  constexpr bool bf16() const { return recipe == Recipe::kBf16 || recipe == Recipe::kNvfp4AsBf16; }
  constexpr bool widens() const { return nvfp4() || recipe == Recipe::kE4m3AsF16; }

  constexpr int w_bits() const { return nvfp4() ? 4 : fp8() ? 8 : 16; }
  // Every warp would widen the same tokens again, so many tokens are widened once, beforehand.
  constexpr int x_bits() const { return fp8() && (!widens() || tokens <= 16) ? 8 : 16; }

  constexpr int threads() const { return 32 * warps; }
  constexpr int ways() const { return warps * kWarpRows / rows; }
  // Enough for 128 bytes of each row of w, where the tile allows it.
  constexpr int warp_slabs() const { return std::min(max_slabs, 16 / w_bits()); }
  constexpr int slabs() const { return ways() * warp_slabs(); }
  constexpr int depth() const { return slabs() * kSlab; }

  constexpr WarpPlace place_of(int warp) const {
    return {warp * kWarpRows % rows, warp * kWarpRows / rows};
  }

  // A stage holds w, x, and then for each of them a word of scales for each slab and row.
  constexpr OperandLayout w() const { return {w_bits(), rows, slabs()}; }
  constexpr OperandLayout x() const { return {x_bits(), tokens, slabs()}; }
  constexpr int x_start() const { return w().bytes(); }
  constexpr int w_scale_start() const { return x_start() + x().bytes(); }
  constexpr int x_scale_start() const {
    return w_scale_start() + (w_bits() < 16 ? 4 * slabs() * rows : 0);
  }
  constexpr int stage_bytes() const {
    return round_up(x_scale_start() + (fp8() ? 4 * slabs() * tokens : 0), 128);
  }

  // The finished sums reuse the stages, as [way][token][row], some tokens at a time. With this
  // pitch the lanes of a warp write to different banks.
  constexpr int sum_tokens() const { return std::min(tokens, 64); }
  constexpr int sum_pitch() const { return rows + 4; }
  constexpr int shared_bytes(int stages) const {
    return kHeaderBytes + std::max(stages * stage_bytes(), 4 * ways() * sum_tokens() * sum_pitch());
  }
};

inline constexpr int kVariantCount = kRecipeCount * static_cast<int>(kShapes.size());

constexpr Variant variant_at(int index) {
  Variant variant{kShapes[index / kRecipeCount], static_cast<Recipe>(index % kRecipeCount)};
  // Where the FP8 instruction is emulated, each product takes more registers.
  if (variant.recipe == Recipe::kE4m3) variant.token_group = std::min(variant.token_group, 16);
  return variant;
}

}  // namespace ng::portable
