#include <algorithm>

#include "core/block_scales.hpp"
#include "core/epilogue.hpp"
#include "core/formats.hpp"
#include "core/four_bit.hpp"
#include "core/output_tile.hpp"
#include "cpu/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/prologue_kernels.hpp"
#include "cpu/token_tiles.hpp"

namespace ng::cpu {
namespace {

// With its scale, if that product is exact.
float load_element(const Operand& operand, int64_t group, int64_t row, int64_t k) {
  if (!operand.format.scales_elements()) return load_float(operand.codes, group, row, k);
  const int64_t index = k / operand.scale_k();
  return load_unscaled(operand, group, row, k, index) *
         load_group_scale(operand, group, row, index);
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

// One row of a matrix, which every index of a row or a group then leads to.
Matrix row_of(const Matrix& matrix, int64_t group, int64_t row) {
  if (!matrix.present()) return matrix;
  const int64_t bytes = matrix.offset(group, row, 0) * element_bytes(matrix.dtype);
  return {static_cast<char*>(matrix.data) + bytes, matrix.dtype, 0, 0, matrix.col_stride};
}

// A whole row of a problem that gathers, or has an activation.
void compute_row(const GemmProblem& problem, int64_t group, int64_t row) {
  const Gating& gating = problem.gating;
  const Matrix out = row_of(problem.epilogue.out, group, row);
  std::vector<float> sums(gating.present() ? problem.n : 0);
  GemmProblem product = problem;
  product.epilogue.out = gating.present() ? Matrix{sums.data(), gating.dtype, 0, 0, 1} : out;
  const int64_t source = problem.gather.source(row);
  for (int64_t col = 0; col < problem.n; ++col) {
    finish_element(product, group, source, col, scaled_sum(problem, group, source, col));
  }
  if (!gating.present()) return;
  Matrix scale = gating.scale;
  if (gating.scaling == Scaling::kGiven) scale.row_stride = scale.col_stride = 0;
  reference_prologue({.rows = 1,
                      .cols = static_cast<int>(problem.out_cols()),
                      .x = product.epilogue.out,
                      .norm = {},
                      .activation = gating.activation,
                      .scaling = gating.scaling,
                      .out = out,
                      .scale = row_of(scale, group, row),
                      .pow2_scales = gating.pow2_scales});
}

}  // namespace

void reference_gemm(const GemmProblem& problem, int threads) {
  constexpr int kCols = 64;
  const std::vector<TokenTile> tiles = prepare_token_tiles(problem, 16);
  if (problem.gating.present() || problem.gather.present()) {
    parallel_for(std::ssize(tiles), threads, [&](int64_t index) {
      const auto [group, row, count] = tiles[index];
      for (int i = 0; i < count; ++i) compute_row(problem, group, row + i);
    });
    return;
  }
  const int64_t across = ceil_div(problem.n, kCols);
  parallel_for(std::ssize(tiles) * across, threads, [&](int64_t index) {
    const auto [group, row, count] = tiles[index / across];
    const int64_t col = index % across * kCols;
    compute_tile(problem, {group, row, col, count, piece_length(problem.n, col, kCols)});
  });
}

}  // namespace ng::cpu
