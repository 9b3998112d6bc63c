// The definition of the quantisers: one thread, one element at a time.
#include <algorithm>

#include "core/quant_arithmetic.hpp"
#include "cpu/quant_kernels.hpp"

namespace ng::cpu {
namespace {

template <class Body>
void for_each_element(const QuantProblem& problem, const Body& body) {
  for (int64_t group = 0; group < problem.groups; ++group) {
    for (int64_t row = 0; row < problem.rows; ++row) {
      for (int64_t col = 0; col < problem.cols; ++col) body(group, row, col);
    }
  }
}

template <class Body>
void for_each_scale(const QuantProblem& problem, const Body& body) {
  if (problem.granularity == NG_PER_TENSOR) return body(*problem.scale_of(0, 0, 0));
  const QuantTiles tiles = scale_tiles(problem);
  for (int64_t index = 0; index < tiles.count; ++index) {
    const QuantTile tile = tiles.at(problem, index);
    body(*problem.scale_of(tile.group, tile.row, tile.col));
  }
}

// Each scale's own place holds its amax until all elements have been seen.
void compute_scales(const QuantProblem& problem) {
  for_each_scale(problem, [](float& amax) { amax = 0; });
  for_each_element(problem, [&](int64_t group, int64_t row, int64_t col) {
    float& amax = *problem.scale_of(group, row, col);
    const uint32_t magnitude = magnitude_bits(load_float(problem.values, group, row, col));
    amax = bits_to_float(std::max(magnitude_bits(amax), magnitude));
  });
  for_each_scale(problem, [&](float& scale) {
    scale = scale_from_amax(magnitude_bits(scale), problem.rule, problem.pow2_scales);
  });
}

}  // namespace

Status quantize_reference(const QuantProblem& problem, const Config& /*config*/,
                          const Launch& /*launch*/) {
  if (problem.rule != NG_SCALE_GIVEN) compute_scales(problem);
  for_each_element(problem, [&](int64_t group, int64_t row, int64_t col) {
    const float value = load_float(problem.values, group, row, col);
    store_float(problem.codes, group, row, col,
                scaled_value(value, *problem.scale_of(group, row, col), problem.rule));
  });
  return {};
}

Status dequantize_reference(const QuantProblem& problem, const Config& /*config*/,
                            const Launch& /*launch*/) {
  for_each_element(problem, [&](int64_t group, int64_t row, int64_t col) {
    store_float(problem.values, group, row, col,
                load_float(problem.codes, group, row, col) * *problem.scale_of(group, row, col));
  });
  return {};
}

}  // namespace ng::cpu
