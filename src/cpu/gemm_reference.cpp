#include <algorithm>

#include "core/block_scales.hpp"
#include "core/epilogue.hpp"
#include "core/formats.hpp"
#include "core/nvfp4.hpp"
#include "core/output_tile.hpp"
#include "cpu/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/token_tiles.hpp"

namespace ng::cpu {
namespace {

// With its scale, if that product is exact.
float load_element(const Operand& operand, int64_t group, int64_t row, int64_t k) {
  const Format& format = operand.format;
  const float code = format.element == Element::kE2m1 ? load_e2m1(operand.codes, group, row, k)
                                                      : load_float(operand.codes, group, row, k);
  if (!format.scales_elements()) return code;
  return code *
         load_nvfp4_scale(operand.scales, operand.scale_layout, group, row, k / format.scale_cols);
}

float scaled_sum(const GemmProblem& problem, int64_t group, int64_t row, int64_t col) {
  const int span = scale_span(problem);
  float sum = 0;
  for (int64_t start = 0; start < problem.k; start += span) {
    float partial = 0;
    for (int64_t k = start; k < std::min(start + span, problem.k); ++k) {
      partial += load_element(problem.x, group, row, k) * load_element(problem.w, group, col, k);
    }
    sum += x_block_scale(problem, group, row, start) * w_block_scale(problem, group, col, start) *
           partial;
  }
  return sum;
}

void compute_tile(const GemmProblem& problem, const OutputTile& tile) {
  for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
    for (int64_t col = tile.col; col < tile.col + tile.cols; ++col) {
      finish_element(problem, tile.group, row, col, scaled_sum(problem, tile.group, row, col));
    }
  }
}

}  // namespace

void reference_gemm(const GemmProblem& problem, int threads) {
  constexpr int kCols = 64;
  const std::vector<TokenTile> tiles = prepare_token_tiles(problem, 16);
  const int64_t across = ceil_div(problem.n, kCols);
  parallel_for(std::ssize(tiles) * across, threads, [&](int64_t index) {
    const auto [group, row, count] = tiles[index / across];
    const int64_t col = index % across * kCols;
    compute_tile(problem, {group, row, col, count, piece_length(problem.n, col, kCols)});
  });
}

}  // namespace ng::cpu
