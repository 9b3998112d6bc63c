// Shares a product out among threads, in tiles of the output. No sum is ever split between tiles.
#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/gemm.hpp"
#include "cpu/gemm_tile.hpp"
#include "cpu/parallel.hpp"
#include "cpu/token_tiles.hpp"

namespace ng::cpu {
namespace {

// Fewer multiplications than this take less time than waking a thread.
constexpr double kLeastSharedWork = 1 << 17;

// Widening a token costs as much as multiplying it by this many columns, and likewise for a column.
constexpr int kColsPerWidening = 8;
constexpr int kRowsPerWidening = 16;

struct Width {
  int cols = 0;
  double time = std::numeric_limits<double>::infinity();  // In columns of one token tile.
};

// Narrow tiles share out evenly, and wide ones widen the tokens less often.
Width best_width(int64_t token_tiles, int64_t n, int step, int threads) {
  // Threads do not keep pace with each other, so the last tile ends about half a tile late.
  const double lag = threads > 1 ? 0.5 : 0;
  Width best;
  for (int cols = step; cols <= kMaxTileCols; cols += step) {
    const auto rounds = static_cast<double>(ceil_div(token_tiles * ceil_div(n, cols), threads));
    const double time = (rounds + lag) * (cols + kColsPerWidening);
    if (time < best.time) best = {cols, time};
  }
  return best;
}

int best_height(const GemmProblem& problem, int threads) {
  int best = kMaxBlockedRows;
  if (problem.grouping.present()) return best;
  double least = std::numeric_limits<double>::infinity();
  for (int limit = kMaxBlockedRows; limit >= 64; limit /= 2) {
    const int64_t tiles = ceil_div(problem.m, limit);
    const int rows = round_up(static_cast<int>(ceil_div(problem.m, tiles)), 8);
    const double time =
        best_width(tiles, problem.n, kBlockedColStep, threads).time * (rows + kRowsPerWidening);
    if (time < least) {
      least = time;
      best = rows;
    }
  }
  return best;
}

}  // namespace

void threaded_gemm(const GemmProblem& problem, int threads, Level level, Loop loop) {
  const std::vector<TokenTile> tokens = prepare_token_tiles(
      problem, loop == Loop::kStream ? kMaxStreamRows : best_height(problem, threads));
  const auto streams = [loop](const TokenTile& rows) {
    return loop != Loop::kBlocked && rows.count <= kMaxStreamRows;
  };
  double work = 0;
  for (const TokenTile& rows : tokens) work += 1.0 * rows.count * problem.n * problem.k;
  if (work < kLeastSharedWork) threads = 1;

  const int64_t down = std::ssize(tokens);
  const int step = std::ranges::all_of(tokens, streams) ? 8 : kBlockedColStep;
  const int width = best_width(down, problem.n, step, threads).cols;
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
