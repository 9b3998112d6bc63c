// The compiled variants of the pipelined GEMM, their shared memory, and which thread touches what.
//
// The weights are the mma's operand of 16 rows and the tokens its operand of 8, so few tokens waste
// little. A team of warps shares a ring of stages. Each of its warps multiplies some rows of w by
// all of the tile's tokens, so that a weight is widened once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace ng::portable {

// No scale of a block changes within this much of K, even in a shard, and the NVFP4 scales of a row
// fill one word.
inline constexpr int kSlab = 64;
inline constexpr int kSlabBlocks = 2;  // Of 32.
inline constexpr int kMaxStages = 3;
inline constexpr int kWarpRows = 32;  // Unless the tile has fewer.

// What the weights are, and what the tensor cores multiply. Those of blocks serve MXFP4 and INT4,
// whose scales multiply the sum of each 32 of K. The last is for FP8 tokens, which are widened
// first.
enum class Recipe : uint8_t {
  kE4m3AsF16,
  kE4m3,
  kF16,
  kBf16,
  kNvfp4AsF16,
  kNvfp4AsBf16,
  kBlocksAsF16,
  kBlocksAsBf16,
  kBlocksByE4m3
};
inline constexpr int kRecipeCount = 9;

// A block's tile of `tokens` rows of x by `rows` rows of w.
struct TileShape {
  int tokens;
  int rows;
  int warps_per_sm;  // That the registers allow.
};

inline constexpr std::array<TileShape, 7> kShapes{{
    {8, 16, 16},
    {8, 32, 16},
    {16, 16, 16},
    {16, 32, 16},
    {64, 128, 8},
    {96, 256, 8},
    {128, 256, 8},
}};

// Those of MXFP4 and INT4 are fewer, to save compile time.
inline constexpr std::array<TileShape, 3> kBlockShapes{{{8, 32, 12}, {16, 32, 8}, {64, 128, 8}}};

// The swapped variant computes the transpose of a block-scaled FP8 product: its "tokens" are rows
// of w and its "rows" are tokens. Where N is the smaller side, that leaves less to widen
// beforehand, and tiles that cut N finely.
inline constexpr TileShape kSwappedShape{96, 256, 8};

// The rows of w that are sure to share a scale in a swapped tile, even in a shard.
inline constexpr int kScaleRun = 32;

// A byte in a stage's part of an operand.
struct Place {
  int row;
  int byte;
};

// One operand's part of a stage, row after row.
struct OperandLayout {
  int bits;
  int rows;
  int slabs;
  int lane_groups = 1;  // The groups of eight rows whose sums a lane writes together.
  int lane_rows = 1;    // A lane's rows in each group. Both are powers of two.

  constexpr int slab_bytes() const { return kSlab * bits / 8; }
  constexpr int row_bytes() const { return slabs * slab_bytes(); }
  constexpr int row_chunks() const { return row_bytes() / 16; }
  constexpr int bytes() const { return rows * row_bytes(); }

  // The row of the tile that a row of the stage holds. An mma gives a lane the same rows of every
  // group, and this makes those neighbours in the output. It only permutes the bits of `row`.
  constexpr int source_row(int row) const {
    return row / (8 * lane_groups) * (8 * lane_groups) +
           (row % 8 / lane_rows * lane_groups + row / 8 % lane_groups) * lane_rows +
           row % lane_rows;
  }

  // The XOR gives eight rows different banks, and moves an odd row by both 16 and 64 bytes, which
  // parts it from its neighbour in a read of runs. It repeats every eight rows and 128 bytes.
  constexpr int offset(Place at) const {
    const int swizzle = bits == 4 ? at.row & 2 : (at.row & 7) ^ (at.row & 1) * 4;
    return at.row * row_bytes() + (at.byte ^ swizzle * 16);
  }

  // The offset of a lane's place plus one that is known at compile time, where the two have no bit
  // in common, is the sum of these. The second becomes an instruction's immediate offset.
  constexpr int lane_offset(Place lane, Place known) const {
    return offset({lane.row + known.row % 8, lane.byte + known.byte % 128});
  }
  constexpr int known_offset(Place known) const {
    return known.row / 8 * 8 * row_bytes() + known.byte / 128 * 128;
  }
};

// Where a lane points ldmatrix.x4 for the A operand of an mma, which is 32 bytes of 16 rows.
constexpr Place a_fragment_source(int lane) { return {lane % 16, lane / 16 * 16}; }

// Likewise for the B operands of two, which are 64 bytes of 8 rows.
constexpr Place b_fragment_source(int lane) { return {lane % 8, lane / 8 * 16}; }

// Where operands are widened, a lane takes 16 consecutive elements of a row's slab, four to an mma.
// That is not the order in which the mma counts K, but it is the same one for both operands.
constexpr Place run_source(int lane, int bits) { return {lane / 4, lane % 4 * 2 * bits}; }

// Where each block is scaled, an mma must stay within one, so a lane takes 8 elements of each.
constexpr Place block_source(int lane, int bits) { return {lane / 4, lane % 4 * bits}; }

struct Variant : TileShape {
  Recipe recipe;
  bool swapped = false;

  constexpr bool fp8() const { return recipe == Recipe::kE4m3AsF16 || recipe == Recipe::kE4m3; }
  constexpr bool nvfp4() const {
    return recipe == Recipe::kNvfp4AsF16 || recipe == Recipe::kNvfp4AsBf16;
  }
  constexpr bool blocks() const { return recipe >= Recipe::kBlocksAsF16; }
  constexpr bool scales_tokens() const { return fp8() || recipe == Recipe::kBlocksByE4m3; }
  constexpr bool bf16() const {
    return recipe == Recipe::kBf16 || recipe == Recipe::kNvfp4AsBf16 ||
           recipe == Recipe::kBlocksAsBf16;
  }
  constexpr bool widens() const { return w_bits() == 4 || recipe == Recipe::kE4m3AsF16; }

  constexpr int warp_rows() const { return rows < kWarpRows ? rows : kWarpRows; }
  constexpr int team_warps() const { return rows / warp_rows(); }
  // A block of this variant is several teams of one warp, its ways, which take turns along K.
  constexpr bool streams() const { return team_warps() == 1; }

  constexpr int w_bits() const { return nvfp4() || blocks() ? 4 : fp8() ? 8 : 16; }
  // A team's warps would each widen the same tokens, so those are widened once, beforehand.
  constexpr int x_bits() const { return fp8() && (!widens() || streams()) ? 8 : 16; }

  // That copy is [stage][token][depth], so that a thread's copies need only one address.
  constexpr bool x_in_stages() const { return fp8() && x_bits() == 16; }

  constexpr int slabs() const { return w_bits() == 16 ? 1 : 2; }
  constexpr int depth() const { return slabs() * kSlab; }

  // A stage holds w, x, a word of scales for each slab and row of w, and one for each token. With
  // blocks, a word of zero points for each row of w may take the place of the last.
  constexpr OperandLayout w() const { return {w_bits(), rows, slabs(), warp_rows() / 8}; }
  constexpr OperandLayout x() const { return {x_bits(), tokens, slabs(), streams() ? 1 : 2, 2}; }
  constexpr int x_start() const { return w().bytes(); }
  constexpr int w_scale_start() const { return x_start() + x().bytes(); }
  constexpr int x_scale_start() const {
    return w_scale_start() + (w_bits() < 16 ? 4 * slabs() * rows : 0);
  }
  constexpr int zero_point_start() const { return x_scale_start(); }
  constexpr int stage_bytes() const {
    return round_up(x_scale_start() + (fp8() ? 4 * tokens : 0) + (blocks() ? 4 * rows : 0), 128);
  }
  // Before the stages that several warps share: barriers, and each warp's notes of its jobs.
  constexpr int header_bytes() const {
    return streams() ? 0 : round_up(kMaxStages * (16 + 48 * team_warps()), 128);
  }
  constexpr int shared_bytes(int stages, int ways) const {
    return header_bytes() + ways * stages * stage_bytes();
  }

  // A way leaves its finished sums in a stage, as [token][row]. With this pitch the lanes write to
  // different banks.
  constexpr int sum_pitch() const { return rows + 4; }
};

constexpr Variant variant_of(const TileShape& shape, Recipe recipe) {
  Variant variant{shape, recipe};
  // Where the FP8 instruction is emulated, each product takes more registers.
  if (variant.recipe == Recipe::kE4m3) {
    if (variant.tokens == 96) variant.tokens = 32, variant.rows = 128;
    if (variant.tokens == 128) variant.tokens = 64;
    if (variant.tokens == 16 && variant.rows == 32) variant.warps_per_sm = 12;
  }
  return variant;
}

inline constexpr int kBlockRecipes = 3;
inline constexpr int kSwappedVariant = static_cast<int>(
    (kRecipeCount - kBlockRecipes) * kShapes.size() + kBlockRecipes * kBlockShapes.size());
inline constexpr int kVariantCount = kSwappedVariant + 1;

// The variants that stream come first.
inline constexpr auto kVariants = [] {
  std::array<Variant, kVariantCount> all{};
  auto* next = all.begin();
  const auto add = [&](const auto& shapes, bool blocks, bool streams) {
    for (const TileShape& shape : shapes) {
      for (int recipe = 0; recipe < kRecipeCount; ++recipe) {
        const Variant variant = variant_of(shape, static_cast<Recipe>(recipe));
        if (variant.blocks() == blocks && variant.streams() == streams) *next++ = variant;
      }
    }
  };
  for (const bool streams : {true, false}) {
    add(kShapes, false, streams);
    add(kBlockShapes, true, streams);
  }
  *next = {kSwappedShape, Recipe::kE4m3AsF16, true};
  return all;
}();

constexpr Variant variant_at(int index) { return kVariants[index]; }

inline constexpr int kStreamVariants =
    static_cast<int>(std::ranges::count_if(kVariants, &Variant::streams));

}  // namespace ng::portable
