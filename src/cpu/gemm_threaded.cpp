// Shares a product out among threads, in tiles of the output. No sum is ever split between tiles.
#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/gemm.hpp"
#include "cpu/gemm_operand.hpp"
#include "cpu/gemm_tile.hpp"
#include "cpu/parallel.hpp"
#include "cpu/token_tiles.hpp"

namespace ng::cpu {
namespace {

// Fewer multiplications than this take less time than waking a thread.
constexpr double kLeastSharedWork = 1 << 17;

// What a loop's tiles are made of, and what they cost.
struct Grain {
  int row_step;
  int col_step;
  // Widening a token costs as much as multiplying it by this many columns, and likewise a column.
  int cols_per_widening;
  int rows_per_widening;
};
constexpr Grain kStreamGrain{1, 8, 8, 0};
constexpr Grain kVectorGrain{8, kBlockedColStep, 8, 16};
constexpr Grain kAmxGrain{kAmxStep, kAmxStep, 64, 96};

struct Width {
  int cols = 0;
  double time = std::numeric_limits<double>::infinity();  // In columns of one token tile.
};

// Narrow tiles share out evenly, and wide ones widen the tokens less often.
Width best_width(int64_t token_tiles, int64_t n, const Grain& grain, int threads) {
  // Threads do not keep pace with each other, so the last tile ends about half a tile late.
  const double lag = threads > 1 ? 0.5 : 0;
  Width best;
  for (int cols = grain.col_step; cols <= kMaxTileCols; cols += grain.col_step) {
    const auto rounds = static_cast<double>(ceil_div(token_tiles * ceil_div(n, cols), threads));
    const double time = (rounds + lag) * (cols + grain.cols_per_widening);
    if (time < best.time) best = {cols, time};
  }
  return best;
}

int best_height(const GemmProblem& problem, const Grain& grain, int threads) {
  int best = kMaxBlockedRows;
  if (problem.grouping.present()) return best;
  double least = std::numeric_limits<double>::infinity();
  for (int limit = kMaxBlockedRows; limit >= 64; limit /= 2) {
    const int64_t tiles = ceil_div(problem.m, limit);
    const int rows = round_up(static_cast<int>(ceil_div(problem.m, tiles)), grain.row_step);
    const double time =
        best_width(tiles, problem.n, grain, threads).time * (rows + grain.rows_per_widening);
    if (time < least) {
      least = time;
      best = rows;
    }
  }
  return best;
}

}  // namespace

bool takes(Level level, const GemmProblem& problem) {
  if (level <= Level::kAvx512) return true;
  if (has_runs(problem.w.format)) return false;
  if (problem.x.format.bits() <= 8) return true;
  return level == Level::kAmx && problem.x.format == formats::kBf16 && problem.w.format.packed();
}

void threaded_gemm(const GemmProblem& problem, int threads, Level level, Loop loop) {
  const Grain& blocked = level == Level::kAmx ? kAmxGrain : kVectorGrain;
  const std::vector<TokenTile> tokens = prepare_token_tiles(
      problem, loop == Loop::kStream ? kMaxStreamRows : best_height(problem, blocked, threads));
  const auto streams = [loop](const TokenTile& rows) {
    return loop != Loop::kBlocked && rows.count <= kMaxStreamRows;
  };
  double work = 0;
  for (const TokenTile& rows : tokens) work += 1.0 * rows.count * problem.n * problem.k;
  if (work < kLeastSharedWork) threads = 1;

  const int64_t down = std::ssize(tokens);
  const Grain& grain = std::ranges::all_of(tokens, streams) ? kStreamGrain : blocked;
  const int width = best_width(down, problem.n, grain, threads).cols;
  // Neighbours in this order share their weights.
  parallel_for(down * ceil_div(problem.n, width), threads, [&](int64_t index) {
    const TokenTile& rows = tokens[static_cast<size_t>(index % down)];
    const int64_t col = index / down * width;
    const OutputTile tile{rows.group, rows.row, col, rows.count,
                          piece_length(problem.n, col, width)};
    (streams(rows) ? stream_tile : blocked_tile)(problem, tile, level);
  });
}

}  // namespace ng::cpu
