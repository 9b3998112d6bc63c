#include "cpu/token_tiles.hpp"

#include <algorithm>

#include "core/formats.hpp"
#include "core/grouping.hpp"

namespace ng::cpu {
namespace {

template <class Visit>
void for_each_run_of_indices(const Grouping& grouping, int m, Visit visit) {
  for (int start = 0, end = 0; start < m; start = end) {
    const int group = group_of_row(grouping, start);
    for (end = start + 1; end < m && group_of_row(grouping, end) == group;) ++end;
    visit(TokenTile{group, start, end - start});
  }
}

template <class Visit>
void for_each_group_and_gap(const Grouping& grouping, int m, Visit visit) {
  int earlier_limit = 0;
  for (int group = 0; group < grouping.groups; ++group) {
    const int limit = group_limit(grouping, m, group);
    const TokenTile rows = group_rows(grouping, m, group, limit, earlier_limit);
    visit(rows);
    visit(gap_after(grouping, m, rows));
    earlier_limit = std::max(earlier_limit, limit);
  }
}

void write_zeros(const GemmProblem& problem, const TokenTile& rows) {
  for (int row = rows.row; row < rows.row + rows.count; ++row) {
    for (int64_t col = 0; col < problem.n; ++col) store_float(problem.epilogue.out, 0, row, col, 0);
  }
}

}  // namespace

std::vector<TokenTile> prepare_token_tiles(const GemmProblem& problem, int height) {
  std::vector<TokenTile> tiles;
  const auto take = [&](const TokenTile& rows) {
    if (rows.group == kNoGroup) return write_zeros(problem, rows);
    const size_t before = tiles.size();
    tiles.resize(before + ceil_div(rows.count, height));
    cut_into_tiles(rows, height, tiles.data() + before);
  };
  const auto m = static_cast<int>(problem.m);
  if (problem.grouping.layout == GroupLayout::kRowIndices) {
    for_each_run_of_indices(problem.grouping, m, take);
  } else {
    for_each_group_and_gap(problem.grouping, m, take);
  }
  return tiles;
}

}  // namespace ng::cpu
