// From a grouping's index, whatever it holds, to tiles that lie inside the tensors and never
// overlap. Every back end uses this arithmetic, so a bad value gives the same result on each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/gemm_problem.hpp"
#include "core/token_tile.hpp"

namespace ng {

NG_HOST_DEVICE int64_t load_index(const Matrix& index, int64_t row, int64_t col) {
  return index.dtype == NG_INT64 ? *index.at<int64_t>(0, row, col)
                                 : *index.at<int32_t>(0, row, col);
}

inline constexpr int kNoGroup = -1;

NG_HOST_DEVICE constexpr int group_or_none(int64_t index, int64_t groups) {
  return index >= 0 && index < groups ? static_cast<int>(index) : kNoGroup;
}

// kRowIndices.
NG_HOST_DEVICE int group_of_row(const Grouping& grouping, int64_t row) {
  return group_or_none(load_index(grouping.index, 0, row), grouping.groups);
}

// `row` if it has no group, and otherwise -1.
NG_HOST_DEVICE int row_without_group(const Grouping& grouping, int64_t row) {
  return group_of_row(grouping, row) == kNoGroup ? static_cast<int>(row) : -1;
}

// Any other layout: the group's count or end, held to [0, m].
NG_HOST_DEVICE int group_limit(const Grouping& grouping, int m, int64_t group) {
  const int64_t limit = grouping.index.present() ? load_index(grouping.index, 0, group) : m;
  if (limit < 0) return 0;
  return limit < m ? static_cast<int>(limit) : m;
}

// kEnds: where a group starts, when no earlier one ends past `end`.
NG_HOST_DEVICE constexpr int next_start(const Grouping& grouping, int m, int end) {
  if (grouping.alignment == 1) return end;
  const uint32_t start = round_up(static_cast<uint32_t>(end), grouping.alignment);
  return start < static_cast<uint32_t>(m) ? static_cast<int>(start) : m;
}

// All of a group's rows, as one tile of any height. `earlier_limit` is the greatest before its own.
NG_HOST_DEVICE constexpr TokenTile group_rows(const Grouping& grouping, int m, int group, int limit,
                                              int earlier_limit) {
  const int start =
      grouping.layout == GroupLayout::kEnds ? next_start(grouping, m, earlier_limit) : 0;
  return {group, start, limit > start ? limit - start : 0};
}

// The rows after a group's own that become zeros.
NG_HOST_DEVICE constexpr TokenTile gap_after(const Grouping& grouping, int m,
                                             const TokenTile& rows) {
  if (!grouping.zero_gaps || rows.count == 0) return {};
  const int end = rows.row + rows.count;
  return {kNoGroup, end, next_start(grouping, m, end) - end};
}

// Writes the ceil(count / height) tiles of a run of rows, and returns how many. Kernels with tall
// tiles skip empty slabs of 64 rows and are scheduled statically, so the slabs are dealt evenly.
NG_HOST_DEVICE constexpr int cut_into_tiles(const TokenTile& rows, int height, TokenTile* tiles) {
  constexpr int kSlabRows = 64;
  if (rows.count <= height) {
    if (rows.count > 0) *tiles = rows;
    return rows.count > 0 ? 1 : 0;
  }
  const int count = ceil_div(rows.count, height);
  const int unit = height > 2 * kSlabRows && height % kSlabRows == 0 ? kSlabRows : height;
  const int units = ceil_div(rows.count, unit);
  const int share = units / count;
  for (int i = 0, done = 0; i < count; ++i) {
    const int wanted = (share + (i < units - share * count ? 1 : 0)) * unit;
    const int taken = wanted < rows.count - done ? wanted : rows.count - done;
    tiles[i] = {rows.group, rows.row + done, taken};
    done += taken;
  }
  return count;
}

// No index gives more tiles than this.
constexpr int64_t max_token_tiles(const GemmProblem& problem, int height) {
  const Grouping& grouping = problem.grouping;
  if (grouping.layout == GroupLayout::kRowIndices) return problem.m;
  if (grouping.layout != GroupLayout::kEnds) return grouping.groups * ceil_div(problem.m, height);
  const int64_t started = grouping.groups < problem.m ? grouping.groups : problem.m;
  return started + (problem.m - started) / height;
}

// For cost models: the rows of a group that has any, and how many such groups there are.
constexpr int64_t expected_rows(const GemmProblem& problem) {
  const int64_t hint = problem.grouping.expected_rows;
  return hint > 0 && hint < problem.m ? hint : problem.m;
}

constexpr int64_t expected_groups(const GemmProblem& problem) {
  const Grouping& grouping = problem.grouping;
  if (grouping.layout != GroupLayout::kEnds && grouping.layout != GroupLayout::kRowIndices) {
    return grouping.groups;
  }
  const int64_t filled = ceil_div(problem.m, expected_rows(problem));
  return filled < grouping.groups ? filled : grouping.groups;
}

// The scratch for a problem's list, a multiple of 16 bytes: its size and counter, and then its
// tiles.
constexpr size_t tile_list_bytes(const GemmProblem& problem, int height) {
  if (!problem.grouping.present()) return 0;
  return sizeof(TokenTile) * (1 + static_cast<size_t>(max_token_tiles(problem, height)));
}

inline TokenTileList tile_list_at(void* scratch) {
  return {static_cast<int32_t*>(scratch), static_cast<TokenTile*>(scratch) + 1,
          static_cast<uint32_t*>(scratch) + 1};
}

}  // namespace ng
