#include "core/epilogue.hpp"
#include "cpu/gemm_tile.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

NG_INLINE void finish_rows(const GemmProblem& problem, const OutputTile& tile, float* sums,
                           int pitch) {
  const Epilogue& epilogue = problem.epilogue;
  const bool scaled = problem.w.format.scales_sum();
  const float alpha = alpha_of(epilogue, tile.group);
  const int cols = tile.cols;
  float w_scales[kMaxTileCols];
  float bias[kMaxTileCols];
  float addend[kMaxTileCols];
  for (int j = 0; scaled && j < cols; ++j) {
    w_scales[j] = *problem.w.scales.at<float>(tile.group, tile.col + j, 0);
  }
  if (epilogue.bias.present()) load_run(epilogue.bias, {tile.group, 0, tile.col, cols}, bias);

  for (int row = 0; row < tile.rows; ++row, sums += pitch) {
    const Run run{tile.group, tile.row + row, tile.col, cols};
    if (scaled) {
      const float x_scale = *problem.x.scales.at<float>(run.group, run.row, 0);
      for (int j = 0; j < cols; ++j) sums[j] = sums[j] * w_scales[j] * x_scale;
    }
    for (int j = 0; j < cols; ++j) sums[j] *= alpha;
    if (epilogue.bias.present()) {
      for (int j = 0; j < cols; ++j) sums[j] += bias[j];
    }
    if (epilogue.addend.present()) {
      load_run(epilogue.addend, run, addend);
      for (int j = 0; j < cols; ++j) sums[j] += addend[j];
    }
    store_run(epilogue.out, run, sums);
  }
}

}  // namespace

void finish_tile(const GemmProblem& problem, const OutputTile& tile, float* sums, int pitch,
                 Level level) {
  with_level(level, [&](auto /*lanes*/) { finish_rows(problem, tile, sums, pitch); });
}

}  // namespace ng::cpu
