#include "ops/fp8_grouped_gemm.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/gemm_key.hpp"
#include "ops/dispatch.hpp"
#include "ops/fp8_block_gemm.hpp"

namespace ng::ops {
namespace {

using Args = ng_fp8_grouped_gemm_args;

constexpr int32_t kMaxAlignment = 1 << 20;

Status check_alignment(const Args& args) {
  if (args.alignment < 0 || args.alignment > kMaxAlignment) {
    return invalid_argument("alignment is %d; it should be from 0 to %d", args.alignment,
                            kMaxAlignment);
  }
  if (args.offsets.dtype == NG_ABSENT && (args.alignment > 1 || args.zero_gaps != 0)) {
    return invalid_argument("alignment or zero_gaps is set; they should come only with offsets");
  }
  return {};
}

Status find_layout(const Args& args, GroupLayout& layout) {
  const bool has_offsets = args.offsets.dtype != NG_ABSENT;
  const bool has_counts = args.counts.dtype != NG_ABSENT;
  const int given = int{has_offsets} + int{has_counts} + int{args.indices.dtype != NG_ABSENT};
  if (given != 1) {
    return invalid_argument("%d of offsets, counts and indices are given; it should be exactly one",
                            given);
  }
  layout = has_counts ? GroupLayout::kMasked : GroupLayout::kRowIndices;
  if (has_offsets) layout = GroupLayout::kEnds;
  return check_alignment(args);
}

Argument index_of(const Args& args, GroupLayout layout) {
  if (layout == GroupLayout::kEnds) return {"offsets", args.offsets};
  if (layout == GroupLayout::kMasked) return {"counts", args.counts};
  return {"indices", args.indices};
}

// The shape of a tensor that has a row for each token.
Status check_token_shape(Argument argument, const GemmProblem& problem, int64_t cols,
                         const char* flat_meaning, const char* masked_meaning) {
  if (problem.grouping.layout != GroupLayout::kMasked) {
    return check_shape(argument, {problem.m, cols}, flat_meaning);
  }
  return check_shape(argument, {problem.grouping.groups, problem.m, cols}, masked_meaning);
}

Status take_tokens(const Args& args, GemmProblem& problem) {
  const bool masked = problem.grouping.layout == GroupLayout::kMasked;
  const int ndim = masked ? 3 : 2;
  NG_TRY(check_tensor({"x", args.x}, kBlockCodes, ndim));
  NG_TRY(check_tensor({"x_scale", args.x_scale}, kBlockScales, ndim));
  NG_TRY(check_tensor({"out", args.out}, kFloats, ndim));
  problem.m = args.x.shape[ndim - 2];
  NG_TRY(check_token_shape({"x", args.x}, problem, problem.k, "[M, K] with the K of w",
                           "[G, M, K] with the G and K of w"));
  NG_TRY(check_token_shape({"x_scale", args.x_scale}, problem,
                           stored_cols(args.x_scale, problem.x_scale_cols()),
                           "[M, ceil(K/128)], or ceil(K/512) if packed",
                           "[G, M, ceil(K/128)], or ceil(K/512) if packed"));
  NG_TRY(check_token_shape({"out", args.out}, problem, problem.n, "[M, N]", "[G, M, N]"));
  if (masked && problem.grouping.groups * problem.m > kMaxExtent) {
    return invalid_argument("x has %" PRId64 " rows in all; it should have at most %" PRId64,
                            problem.grouping.groups * problem.m, kMaxExtent);
  }
  problem.x.codes = as_matrix(args.x);
  problem.x.scales = as_matrix(args.x_scale);
  problem.epilogue.out = as_matrix(args.out);
  return {};
}

Status take_index(const Args& args, Argument index, GemmProblem& problem) {
  Grouping& grouping = problem.grouping;
  const bool by_row = grouping.layout == GroupLayout::kRowIndices;
  NG_TRY(check_tensor(index, kIndices, 1));
  NG_TRY(check_shape(index, {by_row ? problem.m : grouping.groups}, by_row ? "[M]" : "[G]"));
  grouping.index = as_matrix(index.tensor);
  grouping.alignment = std::max(args.alignment, 1);
  grouping.zero_gaps = args.zero_gaps != 0 && grouping.alignment > 1;
  if (grouping.expected_rows == 0 && grouping.layout != GroupLayout::kMasked) {
    grouping.expected_rows = ceil_div(problem.m, grouping.groups);
  }
  return {};
}

}  // namespace

Status take_grouped_weights(Argument w, Argument w_scale, int32_t expected_rows,
                            GemmProblem& problem) {
  NG_TRY(check_tensor(w, kBlockCodes, 3));
  NG_TRY(check_tensor(w_scale, kBlockScales, 3));
  const int64_t groups = w.tensor.shape[0];
  if (groups == 0) return invalid_argument("%s has 0 groups; it should have 1 or more", w.name);
  if (expected_rows < 0) {
    return invalid_argument("expected_rows is %d; it should be 0 or more", expected_rows);
  }
  problem.n = w.tensor.shape[1];
  problem.k = w.tensor.shape[2];
  problem.w.codes = as_matrix(w.tensor);
  problem.x.format = formats::kFp8Group;
  problem.w.scales = as_matrix(w_scale.tensor);
  const bool per_row = problem.n > 1 && w_scale.tensor.shape[1] == problem.n;
  problem.w.format = per_row ? formats::kFp8Group : formats::kFp8Block;
  problem.grouping.groups = groups;
  problem.grouping.expected_rows = expected_rows;
  const int64_t rows = per_row ? problem.n : ceil_div(problem.n, kScaleBlock);
  return check_shape(w_scale, {groups, rows, stored_cols(w_scale.tensor, problem.w_scale_cols())},
                     "[G, ceil(N/128) or N, ceil(K/128)] for weights [G, N, K], or ceil(K/512) if "
                     "packed");
}

Status fp8_grouped_gemm(const Args& args, const ng_call& call, ng_plan* report) {
  GemmProblem problem;
  NG_TRY(find_layout(args, problem.grouping.layout));
  const Argument index = index_of(args, problem.grouping.layout);
  NG_TRY(
      take_grouped_weights({"w", args.w}, {"w_scale", args.w_scale}, args.expected_rows, problem));
  NG_TRY(take_tokens(args, problem));
  NG_TRY(take_index(args, index, problem));
  NG_TRY(check_memory(
      {{"out", args.out}},
      {{"x", args.x}, {"x_scale", args.x_scale}, {"w", args.w}, {"w_scale", args.w_scale}, index},
      report != nullptr));

  if (problem.m == 0 || problem.n == 0) {
    return dispatch_nothing(kBlockGemm, args.x.device, call, report);
  }
  return dispatch(kBlockGemm, problem, args.x.device, call, report);
}

}  // namespace ng::ops
