// The tiles of the LoRA kernels and their places in shared memory, for the planner and the kernels.
#pragma once

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"

namespace ng::portable::lora {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMaxTileRows = kThreads;
inline constexpr int kWalkerBytes = 6912;  // At least the static shared memory of a kernel.

inline constexpr int kChunk = 8;  // Elements in 16 bytes.
inline constexpr int kStep = 16;  // The depth of one mma.

// An odd number of chunks, so that eight rows in sequence are in different banks.
NG_HOST_DEVICE constexpr int operand_pitch(int depth) { return round_up(depth, kStep) * 2 + 16; }

// A block sums `rows` x `columns` outputs, through a ring of `stages` that each hold `depth` of K.
struct ShrinkVariant {
  int rows;
  int columns;
  int depth;
  int stages;
  int blocks_per_sm;      // As far as registers go.
  bool in_chunks = true;  // For problems that read whole chunks, or else for all others.

  NG_HOST_DEVICE constexpr int stage_bytes() const {
    return (rows + columns) * operand_pitch(depth);
  }
  // In floats. The 4 spread the rows that a warp writes together over the banks.
  NG_HOST_DEVICE constexpr int partial_pitch() const { return columns + 4; }
};

inline constexpr std::array<ShrinkVariant, 10> kShrinkVariants{{
    {8, 16, 128, 4, 6},
    {8, 16, 512, 4, 5},
    {32, 16, 128, 4, 5},
    {32, 32, 128, 4, 4},
    {64, 16, 256, 4, 3},
    {64, 32, 128, 3, 3},
    {64, 64, 128, 5, 2},
    {8, 16, 128, 4, 8, false},
    {32, 32, 128, 3, 4, false},
    {64, 16, 128, 3, 5, false},
}};

// A variant whose blocks each take 1 / `split` of K.
struct ShrinkLayout : ShrinkVariant {
  // Each warp takes one step in every kWarps. A split or a stage starts on such a round.
  static constexpr int kRound = kWarps * kStep;

  int split = 1;
  int k = 0;

  constexpr int k_each() const { return round_up(ceil_div(k, split), kRound); }
  // The warps' partial sums replace the stages. Peers write into the inbox at any time.
  constexpr int inbox() const {
    return std::max(std::min(stages, ceil_div(k_each(), depth)) * stage_bytes(),
                    kWarps * rows * partial_pitch() * 4);
  }
  constexpr int bytes() const { return inbox() + (split > 1 ? rows * columns * 4 : 0); }
};

// A block updates `rows` x `columns` outputs. It holds weights, x and the old outputs, in order.
struct ExpandLayout {
  static constexpr int kWarpRows = 16;
  static constexpr int kWarpColumns = 64;
  static constexpr int kBlocksPerSm = 5;
  // Added after every 8 rows of the weights, since one ldmatrix reads two rows from four of these.
  static constexpr int kSkew = 32;

  int rows = 0;
  int columns = 0;
  int max_rank = 0;

  NG_HOST_DEVICE constexpr int pitch() const { return operand_pitch(max_rank); }
  NG_HOST_DEVICE constexpr int weight_row(int row) const { return row * pitch() + row / 8 * kSkew; }
  NG_HOST_DEVICE constexpr int x() const { return weight_row(columns); }
  NG_HOST_DEVICE constexpr int old() const {
    return round_up(x() + round_up(rows, kWarpRows) * pitch(), 128);
  }
  // Eight lanes read 64 bytes from each of two rows.
  NG_HOST_DEVICE constexpr int old_pitch() const { return columns * 2 + 64; }
  NG_HOST_DEVICE constexpr int bytes() const { return old() + rows * old_pitch(); }

  // The column, of 32, that is column `n` of the `mma`-th of four products. A lane gets columns
  // 2q and 2q + 1 of each, and so ends up with the 8 neighbouring outputs from 8q on.
  NG_HOST_DEVICE static constexpr int column_of(int mma, int n) {
    return n / 2 * 8 + mma * 2 + n % 2;
  }
};

// A block looks up a strip of columns for at least as many positions as give each thread one.
inline constexpr int kLookupColumns = 16;
inline constexpr int kLookupRows = kThreads / kLookupColumns;
inline constexpr int kLookupBlocksPerSm = 12;

}  // namespace ng::portable::lora
