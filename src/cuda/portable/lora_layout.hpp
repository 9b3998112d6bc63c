// The tiles of the LoRA kernels and their places in shared memory, for the planner and the kernels.
#pragma once

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"

namespace ng::portable::lora {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMaxTileRows = kThreads;
inline constexpr int kWalkerBytes = 6 << 10;  // At least the static shared memory of a kernel.

inline constexpr int kChunk = 8;  // Elements in 16 bytes.
inline constexpr int kStep = 16;  // The depth of one mma.

// An odd number of chunks, so that eight rows in sequence are in different banks.
NG_HOST_DEVICE constexpr int operand_pitch(int depth) { return round_up(depth, kStep) * 2 + 16; }

// A block sums `rows` x `columns` outputs over 1 / `split` of K, taking `depth` of it at a time.
struct ShrinkLayout {
  static constexpr int kStages = 4;
  // Each warp takes one step in every kWarps. A split or a stage starts on such a round.
  static constexpr int kRound = kWarps * kStep;

  int rows = 0;
  int columns = 0;
  int depth = 0;
  int split = 1;
  int k = 0;

  NG_HOST_DEVICE constexpr int k_each() const { return round_up(ceil_div(k, split), kRound); }
  NG_HOST_DEVICE constexpr int stage_bytes() const {
    return (rows + columns) * operand_pitch(depth);
  }
  // In floats. The 4 spread the rows that a warp writes together over the banks.
  NG_HOST_DEVICE constexpr int partial_pitch() const { return columns + 4; }
  // The warps' partial sums replace the stages. Peers write into the inbox at any time.
  NG_HOST_DEVICE constexpr int inbox() const {
    const int stages = std::min(int{kStages}, ceil_div(k_each(), depth));
    return std::max(stages * stage_bytes(), kWarps * rows * partial_pitch() * 4);
  }
  NG_HOST_DEVICE constexpr int bytes() const {
    return inbox() + (split > 1 ? rows * columns * 4 : 0);
  }
};

struct ShrinkVariant {
  int rows;
  int columns;
  int blocks_per_sm;  // As far as registers go.
};

inline constexpr std::array<ShrinkVariant, 4> kShrinkVariants{
    {{8, 16, 6}, {32, 32, 4}, {64, 16, 4}, {64, 64, 2}}};

// A block updates `rows` x `columns` outputs. It holds weights, x and the old outputs, in order.
struct ExpandLayout {
  static constexpr int kWarpRows = 16;
  static constexpr int kWarpColumns = 64;
  static constexpr int kBlocksPerSm = 4;
  // Added after every 8 rows of the weights, since one ldmatrix reads two rows from four of these.
  static constexpr int kSkew = 32;

  int rows = 0;
  int columns = 0;
  int max_rank = 0;

  NG_HOST_DEVICE constexpr int pitch() const { return operand_pitch(max_rank); }
  NG_HOST_DEVICE constexpr int weight_row(int row) const { return row * pitch() + row / 8 * kSkew; }
  NG_HOST_DEVICE constexpr int x() const { return weight_row(columns); }
  NG_HOST_DEVICE constexpr int old() const { return round_up(x() + rows * pitch(), 128); }
  // Eight lanes read 64 bytes from each of two rows.
  NG_HOST_DEVICE constexpr int old_pitch() const { return columns * 2 + 64; }
  NG_HOST_DEVICE constexpr int bytes() const { return old() + rows * old_pitch(); }

  // The column, of 32, that is column `n` of the `mma`-th of four products. A lane gets columns
  // 2q and 2q + 1 of each, and so ends up with the 8 neighbouring outputs from 8q on.
  NG_HOST_DEVICE static constexpr int column_of(int mma, int n) {
    return n / 2 * 8 + mma * 2 + n % 2;
  }
};

// A block looks up one element with each thread.
inline constexpr int kLookupRows = 8;
inline constexpr int kLookupColumns = kThreads / kLookupRows;
inline constexpr int kLookupBlocksPerSm = 12;

}  // namespace ng::portable::lora
