// The layer loop's compiled kinds, who computes what, and where things lie in shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/divisor.hpp"
#include "cuda/sm90/common/layout.hpp"

namespace ng::sm90::layer {

inline constexpr int kMostSplit = 8;
inline constexpr int kMostStages = 16;
inline constexpr int kStageBlocks = 2;  // Of 128 along K. Four are no faster.
inline constexpr int kMostSlots = 256;
inline constexpr int kMostCols = 1 << 16;  // Of K. It keeps all sizes within 32 bits.

// The workers convert the tokens together. Then the first and the last four become groups of
// consumers, and the others finishers.
inline constexpr int kConsumerWarps = 4;
inline constexpr int kFinisherWarps = 8;
inline constexpr int kWorkerWarps = 2 * kConsumerWarps + kFinisherWarps;
inline constexpr int kThreads = 32 * (kWorkerWarps + 2);  // With a loader of weights and of scales.

enum class Role : uint8_t {
  kLinear,
  kGateUp,  // Each chosen expert meets all tokens, and its own slots' results are kept.
  kDown,    // Each chosen expert meets its slots, and a token's results are added up.
};

// What comes before the quantiser. Each kernel has one kind, so that its path is short and
// straight.
enum class Step : uint8_t { kNone, kNorm, kActivation };

struct Kind {
  Role role;
  ng_dtype dtype;  // Of x in memory. E4M3 needs no quantiser.
  Step step = Step::kNone;

  constexpr bool operator==(const Kind&) const = default;
};

// clang-format off
inline constexpr std::array kKinds{
    Kind{Role::kLinear, NG_FLOAT8_E4M3}, Kind{Role::kLinear, NG_BFLOAT16}, Kind{Role::kLinear, NG_FLOAT16},
    Kind{Role::kLinear, NG_BFLOAT16, Step::kNorm}, Kind{Role::kLinear, NG_FLOAT16, Step::kNorm},
    Kind{Role::kLinear, NG_BFLOAT16, Step::kActivation}, Kind{Role::kLinear, NG_FLOAT16, Step::kActivation},
    Kind{Role::kGateUp, NG_FLOAT8_E4M3}, Kind{Role::kGateUp, NG_BFLOAT16}, Kind{Role::kGateUp, NG_FLOAT16},
    Kind{Role::kDown, NG_FLOAT8_E4M3}, Kind{Role::kDown, NG_BFLOAT16}, Kind{Role::kDown, NG_FLOAT16},
};
// clang-format on

// The most tokens that a tile meets at once, by kernel.
inline constexpr std::array kTileTokens{8, 16};

// The run-time parameters of a launch.
struct Tuning {
  int rows = kSlab;  // Weight rows of a tile.
  int split = 1;     // CTAs of a cluster, which share out K, or under kDown the slots.
  // They send each block's sums apart, to be added in order. That gives the bits of no split.
  bool ordered = false;
};

// A run of blocks along K, of rows of x, or of sorted slots.
struct Span {
  int begin;
  int count;

  constexpr int end() const { return begin + count; }
};

// The stream loop cuts K in the same places.
constexpr Span share_of(int whole, Divisor split, int rank) {
  const int begin = whole * rank / split;
  return {begin, whole * (rank + 1) / split - begin};
}

// A tile is one box of weight rows, or one of gates and one of their partners `up_offset` further
// on. Clusters take the tiles in turn.
struct Tiling {
  Divisor split;
  Divisor tiles;  // Of one matrix.
  int clusters;
  int k_blocks;
  int rows;
  int box_rows;
  int up_offset;
  bool ordered;

  // Of a token's sum.
  constexpr int parts() const { return ordered ? k_blocks : split.value(); }
  // Of row `row` of the tile whose first is `first`.
  constexpr int weight_row(int first, int row) const {
    return first + row + (row < box_rows ? 0 : up_offset - box_rows);
  }
  constexpr int live_warps() const { return ceil_div(rows, kWarpRows); }
};

// Shared memory starts with the barriers: for x's arrival, for its conversion and for each table,
// and pairs for the inboxes and the stages.
inline constexpr int kArrivedBarrier = 0;
inline constexpr int kConvertedBarrier = 8;
inline constexpr int kTableBarriers = kPairBytes;
inline constexpr int kInboxBarriers = 2 * kPairBytes;
inline constexpr int kRingBarriers = 4 * kPairBytes;
inline constexpr int kFirstFree = 512;

// A slot's key is its expert above its own number.
struct Sorting {
  uint32_t keys[kMostSlots];
  uint32_t sorted[kMostSlots];
  uint32_t targets[kMostSlots];  // kDown: of each sorted slot.
  float weights[kMostSlots];
  int starts[kMostSlots + 8];  // Of each expert's run of sorted slots, and then the end.
  uint32_t heads[kMostSlots / 32];
};

// A stage has its blocks' scales in 16 bytes for each eight rows, or a scale for each row.
inline constexpr int kStageScaleBytes = 4 * kSlab;
constexpr int stage_scales(Role role) {
  return kFirstFree + (role == Role::kLinear ? 0 : static_cast<int>(sizeof(Sorting)));
}

// An inbox has an entry for each part of each token that the CTA finishes. An entry is a sum for
// each row of the tile, with rows r and r + 8 side by side. Then comes padding against bank
// conflicts, which in an ordered split holds the scale of each warp's rows.
inline constexpr int kEntryScales = 4 * kSlab;
inline constexpr int kEntryBytes = kEntryScales + 4 * kConsumerWarps;
constexpr int entry_offset(unsigned row) {
  return static_cast<int>((row / 16 * 8 + row % 8) * 8 + row / 8 % 2 * 4);
}

// Where a sum goes: the rank that finishes its token, above the offset of its entry in an inbox. A
// token's entries are its `parts` of K in order, or under kDown its slots.
inline constexpr int kOwnerShift = 24;
constexpr uint32_t target_of(int token, int part, int parts, Divisor split) {
  const int own = token / split;
  return (token - own * split.value()) << kOwnerShift | (own * parts + part) * kEntryBytes;
}

// A unit is one block of one row of x.
inline constexpr int kUnitBytes = 2 * kScaleBlock;
inline constexpr int kWarpUnits = 4;

// What a CTA holds beside the ring.
struct Needs {
  Role role;
  int x_rows;
  int blocks;          // The most along K.
  int k_blocks;        // Of a whole row.
  int planes{};        // Of 16-bit units to convert: none for codes, two with a residual or a gate.
  int weight_bytes{};  // Of an element of a norm's weight, or 0.
  bool has_tables{};   // For steps that need whole rows: a word for each of their units.
  int entries;
  int inboxes{};
};

struct Layout {
  int stages;
  int free_stages;  // The others hold the units until those are converted.
  int stage_bytes;
  int ring;
  int codes;
  int pitch;  // In 16 bytes, from one 16 of K to the next. Rows lie 16 bytes apart.
  int x_scales;
  int scale_pitch;  // In words, from one row to the next.
  int inboxes;
  int inbox_bytes;
  int units;
  int plane_bytes;
  int norm_weight;
  int row_terms;  // A word for each row, and then the two tables.
  int table_bytes;
  int total;

  constexpr int table(int index, int x_rows) const {
    return row_terms + 4 * x_rows + index * table_bytes;
  }
};

// wgmma reads whole slabs, whole groups of eight tokens and whole stages. What it reads past the
// real ones reaches no sum that is kept, but must lie inside the allocation. The units overlap the
// ring's last stages as far as it takes to keep within `room`.
constexpr Layout layout_of(const Needs& needs, int tokens, int rows, int stages, int room) {
  Layout layout{};
  layout.stages = stages;
  layout.stage_bytes = kStageBlocks * rows * kStageRowBytes;
  layout.inboxes = stage_scales(needs.role) + stages * kStageScaleBytes;
  layout.inbox_bytes = needs.entries * kEntryBytes;
  layout.row_terms = layout.inboxes + needs.inboxes * layout.inbox_bytes;
  layout.table_bytes = needs.has_tables ? 4 * needs.x_rows * needs.k_blocks : 0;
  layout.x_scales = round_up(layout.table(2, needs.x_rows), 16);
  // Odd pitches spread a warp's accesses over the banks.
  layout.scale_pitch = round_up(needs.blocks, 4) | 4;
  layout.pitch = needs.x_rows | 1;
  layout.codes = layout.x_scales + 4 * needs.x_rows * layout.scale_pitch;
  layout.ring = round_up(layout.codes + needs.blocks * layout.pitch * kScaleBlock, 1024);

  const int ring_end = layout.ring + stages * layout.stage_bytes;
  const int codes_read = round_up(needs.blocks, kStageBlocks) * layout.pitch * kScaleBlock;
  const int read_end =
      std::max({ring_end + (kSlab - rows) * kStageRowBytes, layout.codes + codes_read + 16 * tokens,
                layout.codes + 4 * tokens * layout.scale_pitch});
  layout.plane_bytes = round_up(needs.x_rows * needs.blocks, kWarpUnits) * kUnitBytes;
  const int planes = needs.planes * layout.plane_bytes;
  const int staged = planes + needs.blocks * kScaleBlock * needs.weight_bytes;
  layout.units = std::clamp((room - staged) & -kUnitBytes, layout.ring, ring_end);
  layout.norm_weight = layout.units + planes;
  layout.free_stages = (layout.units - layout.ring) / layout.stage_bytes;
  layout.total = std::max(read_end, layout.units + staged);
  return layout;
}

}  // namespace ng::sm90::layer
