// The compiled variants of the two Hopper loops: all that is fixed at build time.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "core/gemm_problem.hpp"

namespace ng::sm90 {

inline constexpr int kStageRowBytes = 128;  // The K extent of a stage: one swizzle span.
inline constexpr int kSlab = 64;            // The rows of wgmma's first operand.
inline constexpr int kWarpRows = 16;        // One warp's share of them.
inline constexpr int kLoaderWarps = 3;      // For weights, tokens and scales.

// What happens to a stage's sum on its way into the FP32 total.
struct Recipe {
  const char* name;
  const char* formats;
  Format w;
  int parts = 1;  // 2 where the weight's scale changes half-way through each stage, and 4 per 32.
  bool fast_accumulation = false;
  bool reads_words = false;  // A row's four UE8M0 scales of a stage stay in their word.

  // The scales of a stage, for each token and for each run of weight rows.
  constexpr int x_scales() const { return w.has_small_blocks() ? parts : 1; }
  constexpr int w_scales() const { return reads_words ? 1 : parts; }
};

enum RecipeId : uint8_t {
  kBlock,
  kRows,
  kBlockShard,
  kRowsShard,
  kChannel,
  kChannelFast,
  kBf16,
  kFp16,
  kBlock32,
  kRows32,
  kMxfp8
};

inline constexpr std::array kRecipes{
    Recipe{"block", "E4M3, weight scales per 128x128", formats::kFp8Block},
    Recipe{"rows", "E4M3, weight scales per 1x128", formats::kFp8Group},
    Recipe{"blockshard", "E4M3, weight scales per 128x128, offset by 64 in K", formats::kFp8Block,
           2},
    Recipe{"rowsshard", "E4M3, weight scales per 1x128, offset by 64 in K", formats::kFp8Group, 2},
    Recipe{"channel", "E4M3, scales per row of x and of w", formats::kFp8Row},
    Recipe{"channelfast", "E4M3, scales per row of x and of w, fast accumulation", formats::kFp8Row,
           1, true},
    Recipe{"bf16", "BF16", formats::kBf16},
    Recipe{"fp16", "FP16", formats::kF16},
    Recipe{"block32", "E4M3, weight scales per 32x32", formats::kFp8Block32, 4},
    Recipe{"rows32", "E4M3, weight scales per 1x32", formats::kFp8Group32, 4},
    Recipe{"mxfp8", "E4M3, UE8M0 weight scales per 1x32", formats::kFp8Group32, 4, false, true},
};

enum class Loop : uint8_t { kStream, kTile };

struct Variant {
  Loop loop;
  RecipeId recipe_id;
  int tokens;     // Of a tile.
  int rows;       // Weight rows of a tile. The stream loop may use fewer at run time.
  int consumers;  // Warpgroups.

  constexpr Recipe recipe() const { return kRecipes[recipe_id]; }
  constexpr bool streams() const { return loop == Loop::kStream; }
  constexpr bool scales_stages() const { return recipe().w.scales_spans(); }
  constexpr bool scales_tiles() const { return recipe().w.scales_sum(); }
  constexpr bool scales_each_row() const {
    return scales_tiles() || (scales_stages() && recipe().w.scale_rows == 1);
  }
  constexpr int loaders() const { return scale_slots() > 0 ? kLoaderWarps : kLoaderWarps - 1; }
  constexpr int consumer_warps() const { return 4 * consumers; }
  // The tile loop has one more warp, which stores its output.
  constexpr int threads() const { return 32 * (consumer_warps() + (streams() ? kLoaderWarps : 4)); }
  // As far as registers go.
  constexpr int blocks_per_sm() const { return streams() && tokens * consumers <= 64 ? 2 : 1; }
  // Whether a consumer has the registers to promote one sum while it computes the next.
  constexpr bool overlaps_promotion() const { return streams() && tokens * consumers <= 128; }

  // A stage has one weight scale for each run of this many rows. Tiles and shards start at
  // multiples of it, so a run never straddles two scale blocks.
  constexpr int w_scale_step() const {
    if (scales_each_row()) return 1;
    return streams() ? kWarpRows : std::gcd(rows, recipe().w.has_small_blocks() ? kSmallBlock : 64);
  }
  constexpr int w_scales_per_part() const { return round_up(rows / w_scale_step(), 4); }

  // Scales have a ring of their own, whose slots each serve several stages.
  constexpr int scale_slots() const {
    return !scales_stages() ? int{scales_tiles()} : streams() ? 3 : 2;
  }
  constexpr int stages_per_slot() const {
    if (scales_tiles()) return 1;
    return scales_each_row() || recipe().w.has_small_blocks() ? 4 : 8;
  }

  // The tile loop has a buffer for each slab's output, this many columns wide. It is cut into
  // boxes.
  constexpr int buffer_cols() const { return rows > 192 ? rows / 2 : rows; }
  constexpr int buffer_bytes() const { return kSlab * buffer_cols() * 2; }
  constexpr int box_cols() const { return buffer_cols() % 64 == 0 ? 64 : buffer_cols(); }
  constexpr int slabs() const { return tokens / kSlab; }
  constexpr int slabs_per_consumer() const { return tokens / kSlab / consumers; }
  constexpr bool halves_last_wave() const { return !streams() && slabs_per_consumer() == 2; }
  // It gains 2% in wide tiles. Narrow ones run for too short a time to pay for the longer code,
  // and three consumers lack the registers.
  constexpr bool unrolls_slots() const {
    return recipe_id == kBlock && rows >= 128 && consumers == 2;
  }
  constexpr bool can_split() const { return streams() || tokens * rows <= 128 * 144; }
  // When K is split, a warp's partial sums travel together.
  constexpr int warp_sum_bytes() const { return kWarpRows * (streams() ? tokens : rows) * 4; }
  // Few go straight from registers, which costs a cycle for each 16 bytes.
  constexpr bool sends_in_bulk() const { return warp_sum_bytes() > 1024; }
};

constexpr Variant stream(RecipeId recipe, int tokens, int rows) {
  return {Loop::kStream, recipe, tokens, rows, rows / kSlab};
}

constexpr Variant tile(RecipeId recipe, int tokens, int rows) {
  return {Loop::kTile, recipe, tokens, rows, tokens == 256 ? 2 : tokens / kSlab};
}

// clang-format off
inline constexpr std::array kVariants{
    stream(kBlock, 8, 64), stream(kBlock, 16, 64), stream(kBlock, 32, 64), stream(kBlock, 64, 64),
    stream(kBlock, 8, 128), stream(kBlock, 16, 128), stream(kBlock, 32, 128), stream(kBlock, 64, 128),
    tile(kBlock, 64, 64), tile(kBlock, 128, 64), tile(kBlock, 128, 96), tile(kBlock, 128, 112),
    tile(kBlock, 128, 128), tile(kBlock, 128, 144), tile(kBlock, 128, 160), tile(kBlock, 128, 176),
    tile(kBlock, 128, 192), tile(kBlock, 192, 128), tile(kBlock, 256, 112), tile(kBlock, 256, 128),

    stream(kRows, 16, 64), stream(kRows, 64, 64), tile(kRows, 128, 128),
    stream(kBlockShard, 16, 64), stream(kBlockShard, 64, 64), tile(kBlockShard, 128, 128),
    stream(kRowsShard, 16, 64), tile(kRowsShard, 128, 128),

    stream(kChannel, 16, 64), stream(kChannel, 32, 64), stream(kChannel, 64, 64),
    stream(kChannel, 16, 128), stream(kChannel, 64, 128),
    tile(kChannel, 128, 64), tile(kChannel, 128, 128), tile(kChannel, 128, 144),
    tile(kChannel, 128, 192), tile(kChannel, 256, 112), tile(kChannel, 256, 128),
    tile(kChannelFast, 128, 144), tile(kChannelFast, 128, 192), tile(kChannelFast, 128, 224),
    tile(kChannelFast, 128, 256),

    stream(kBf16, 16, 64), stream(kBf16, 64, 64), stream(kBf16, 16, 128), tile(kBf16, 128, 128),
    stream(kFp16, 16, 64), stream(kFp16, 64, 64), tile(kFp16, 128, 128),

    stream(kBlock32, 16, 64), stream(kBlock32, 64, 64), tile(kBlock32, 128, 128),
    stream(kMxfp8, 16, 64), stream(kMxfp8, 64, 64),
    stream(kRows32, 16, 64), tile(kRows32, 128, 128),
};
// clang-format on

}  // namespace ng::sm90
