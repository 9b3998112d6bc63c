// What the planners of both 4-bit loops share.
#pragma once

#include <cctype>
#include <string>

#include "core/kernel.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/common/w4_stage.hpp"

namespace ng::sm90::w4 {

// Whether the tiles come from a list. Those of a batch need none.
constexpr bool is_listed(const GemmProblem& problem) {
  return problem.grouping.present() && problem.grouping.layout != GroupLayout::kBatch;
}

constexpr size_t list_bytes(const GemmProblem& problem, int tile_tokens) {
  return is_listed(problem) ? tile_list_bytes(problem, tile_tokens) : 0;
}

constexpr bool reads_weights_once(const GemmProblem& problem, int tile_tokens) {
  return expected_rows(problem) <= tile_tokens &&
         layers_of(problem.w.codes, problem) == problem.grouping.groups;
}

inline bool has_aligned_words(const Matrix& scales) {
  return is_aligned(scales.data, 4) && scales.row_stride % 4 == 0 && scales.group_stride % 4 == 0;
}

inline const char* operand_refusal(const GemmProblem& problem) {
  if (problem.k == 0) return "K is 0";
  const int64_t x_cols = problem.x.format.stored_cols(problem.k);
  if (const char* reason = row_refusal(problem, x_cols, problem.k / 2)) return reason;
  if (problem.w.format.scale_cols == kSmallBlock)
    return decode::groups_refusal(problem.w, problem.k);
  if (!has_aligned_words(problem.w.scales)) {
    return "layout: w_scale and its rows must start at multiples of 4 bytes";
  }
  return nullptr;
}

// Exact, unless the groups' sizes are on the device.
inline int64_t expected_tiles(const GemmProblem& problem, const Variant& shape) {
  const double tiles = static_cast<double>(expected_groups(problem)) * group_tiles(problem, shape);
  return std::llround(tiles) * ceil_div(problem.n, shape.rows);
}

// The time that the memory takes for so many rows of K elements, at its peak.
inline double traffic_us(int64_t rows, double element_bytes, const GemmProblem& problem,
                         const DeviceInfo& device) {
  return static_cast<double>(rows) * static_cast<double>(problem.k) * element_bytes /
         (1e3 * device.memory_gb_per_s);
}

constexpr double bytes_with_scale(const Operand& operand) {
  const int shared = element_bytes(operand.scales.dtype) + (operand.zero_points.present() ? 1 : 0);
  return 0.5 + static_cast<double>(shared) / operand.scale_k();
}

inline double weights_us(const GemmProblem& problem, const DeviceInfo& device) {
  const int64_t layers = std::min(layers_of(problem.w.codes, problem), expected_groups(problem));
  return traffic_us(layers * problem.n, bytes_with_scale(problem.w), problem, device);
}

// What follows from a variant's formats and shape.
inline KernelInfo describe(const char* loop, const Formats& taken, int tokens, int rows) {
  const char* w = format_name(taken.w);
  const char* x = format_name(taken.x);
  const char* narrow = taken.packed() ? "fp4" : "fp8";
  std::string name =
      format("sm90_%s_%s_%s_%dx%d", w, loop, taken.x.bits() < 16 ? narrow : x, tokens, rows);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return {.name = name,
          .operation = pairing_of(taken.w).operation,
          .formats = format("%s w; %s x", w, x),
          .takes = {.x = {taken.x}, .w = {taken.w}, .groupings = every_grouping()}};
}

}  // namespace ng::sm90::w4
