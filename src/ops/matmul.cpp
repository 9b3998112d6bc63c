#include "ops/matmul.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/gemm_key.hpp"
#include "core/settings.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

using Args = ng_matmul_args;

constexpr int32_t kMaxAlignment = 1 << 20;

// kDense stands for any call without an index.
Status find_layout(const Args& args, bool required, GroupLayout& layout) {
  const bool has_offsets = args.offsets.dtype != NG_ABSENT;
  const bool has_counts = args.counts.dtype != NG_ABSENT;
  const int given = int{has_offsets} + int{has_counts} + int{args.indices.dtype != NG_ABSENT};
  if (given > 1 || (required && given == 0)) {
    return invalid_argument("%d of offsets, counts and indices are given; it should be %s one",
                            given, required ? "exactly" : "at most");
  }
  if (given == 1) layout = has_counts ? GroupLayout::kMasked : GroupLayout::kRowIndices;
  if (has_offsets) layout = GroupLayout::kEnds;
  if (args.alignment < 0 || args.alignment > kMaxAlignment) {
    return invalid_argument("alignment is %d; it should be from 0 to %d", args.alignment,
                            kMaxAlignment);
  }
  if (!has_offsets && (args.alignment > 1 || args.zero_gaps != 0)) {
    return invalid_argument("alignment or zero_gaps is set; they should come only with offsets");
  }
  return {};
}

Argument index_of(const Args& args, GroupLayout layout) {
  if (layout == GroupLayout::kEnds) return {"offsets", args.offsets};
  if (layout == GroupLayout::kMasked) return {"counts", args.counts};
  return {"indices", args.indices};
}

// Without an index, x sets the batch and K.
Status read_batch(bool batched, OperandReader& x, OperandReader& w, GemmProblem& problem) {
  NG_TRY(x.read_codes({2, batched ? 3 : 2}, problem.x));
  const auto [stacked, groups, m, k] = x.extents();
  NG_TRY(w.read_codes({2, stacked ? 3 : 2}, problem.w));
  if (groups > 1) problem.grouping = {.layout = GroupLayout::kBatch, .groups = groups};
  return w.check_extents(
      {w.extents().stacked, groups, w.extents().rows, k},
      stacked ? "N rows with the K of x, alone or after the batch of x" : "N rows with the K of x");
}

// With one, the weights do.
Status read_groups(const Args& args, OperandReader& x, OperandReader& w, GemmProblem& problem) {
  Grouping& grouping = problem.grouping;
  const bool masked = grouping.layout == GroupLayout::kMasked;
  NG_TRY(w.read_codes({3, 3}, problem.w));
  NG_TRY(take_groups(w, args.expected_rows, grouping));
  NG_TRY(x.read_codes(masked ? Ranks{3, 3} : Ranks{2, 2}, problem.x));
  const int64_t m = x.extents().rows;
  NG_TRY(x.check_extents({masked, grouping.groups, m, w.extents().k},
                         masked ? "M rows with the G and K of w" : "M rows with the K of w"));

  const Argument index = index_of(args, grouping.layout);
  const bool by_row = grouping.layout == GroupLayout::kRowIndices;
  NG_TRY(check_tensor(index, kIndices, 1));
  NG_TRY(check_shape(index, {by_row ? m : grouping.groups}, by_row ? "[M]" : "[G]"));
  grouping.index = as_matrix(index.tensor);
  grouping.alignment = std::max(args.alignment, 1);
  grouping.zero_gaps = args.zero_gaps != 0 && grouping.alignment > 1;
  if (grouping.expected_rows == 0 && !masked) grouping.expected_rows = ceil_div(m, grouping.groups);
  return {};
}

Status read_epilogue(const Args& args, Argument device_alpha, const Extents& x, const Extents& w,
                     GemmProblem& problem) {
  Epilogue& epilogue = problem.epilogue;
  NG_TRY(read_outputs(args.bias, args.addend, args.out, x, w, epilogue));
  if (args.alpha != nullptr) epilogue.alpha = *args.alpha;
  if (device_alpha.present() && !problem.w.format.has_global_scale) {
    return unsupported("%s is given; with %s weights it should be absent", device_alpha.name,
                       format_name(problem.w.format));
  }
  return read_group_factors(device_alpha, w.stacked ? w.groups : x.groups, epilogue.device_alpha);
}

// Batch-invariant mode forbids it, because only some kernels would take it up.
Status may_accumulate_fast(const ng_call& call, bool& may) {
  int64_t allowed = 0;
  int64_t batch_invariant = 0;
  NG_TRY(get_option(NG_OPTION_ALLOW_FAST_ACCUMULATION, allowed));
  NG_TRY(get_option(NG_OPTION_BATCH_INVARIANT, batch_invariant));
  may = allowed != 0 && batch_invariant == 0 && call.batch_invariant == 0;
  return {};
}

}  // namespace

Status read_outputs(const ng_tensor& bias, const ng_tensor& addend, const ng_tensor& out,
                    const Extents& x, const Extents& w, Epilogue& epilogue) {
  const bool has_groups = x.stacked || w.stacked;
  const int64_t groups = w.stacked ? w.groups : x.groups;
  NG_TRY(check_tensor({"bias", bias}, kOptionalFloats, std::clamp(bias.ndim, 1, 1 + has_groups)));
  NG_TRY(bias.ndim == 2 ? check_shape({"bias", bias}, {groups, w.rows}, "[G, N]")
                        : check_shape({"bias", bias}, {w.rows}, "[N]"));
  const char* meaning = x.stacked ? "[G, M, N]" : "[M, N]";
  NG_TRY(check_tensor({"addend", addend}, kOptionalFloats, 2 + x.stacked));
  NG_TRY(check_tensor({"out", out}, kFloats, 2 + x.stacked));
  NG_TRY(check_matrices({"addend", addend}, x, w.rows, meaning));
  NG_TRY(check_matrices({"out", out}, x, w.rows, meaning));

  epilogue.out = as_matrix(out);
  epilogue.addend = as_matrix(addend);
  epilogue.bias = as_matrix(bias);
  // Its rows are the groups.
  epilogue.bias.group_stride = groups > 1 ? epilogue.bias.row_stride : 0;
  epilogue.bias.row_stride = 0;
  return {};
}

Argument unless_in_place(Argument input, const ng_tensor& out) {
  static constexpr ng_tensor kAbsent{};
  return {input.name, same_elements(out, input.tensor) ? kAbsent : input.tensor};
}

Status take_groups(const OperandReader& w, int32_t expected_rows, Grouping& grouping) {
  grouping.groups = w.extents().groups;
  grouping.expected_rows = expected_rows;
  if (grouping.groups == 0) {
    return invalid_argument("%s has 0 groups; it should have 1 or more", w.codes().name);
  }
  if (expected_rows >= 0) return {};
  return invalid_argument("expected_rows is %d; it should be 0 or more", expected_rows);
}

Status matmul_as(const MatmulForm& form, const Args& args, const ng_call& call, ng_plan* report) {
  GemmProblem problem;
  OperandReader x(args.x, form.x);
  OperandReader w(args.w, form.w);
  NG_TRY(find_layout(args, form.grouped, problem.grouping.layout));
  NG_TRY(problem.grouping.present() ? read_groups(args, x, w, problem)
                                    : read_batch(form.batched, x, w, problem));
  problem.m = x.extents().rows;
  problem.n = w.extents().rows;
  problem.k = x.extents().k;
  const int64_t rows = x.extents().groups * problem.m;
  if (rows > kMaxExtent) {
    return invalid_argument("%s has %" PRId64 " rows in all; it should have at most %" PRId64,
                            form.x.codes, rows, kMaxExtent);
  }
  NG_TRY(x.read_scales(false, problem.x, problem.epilogue.x_global));
  NG_TRY(w.read_scales(true, problem.w, problem.epilogue.w_global));
  const Argument device_alpha{form.device_alpha, args.device_alpha};
  NG_TRY(read_epilogue(args, device_alpha, x.extents(), w.extents(), problem));

  // An addend that is the output is safe: each element is read before its one write.
  NG_TRY(check_memory({{"out", args.out}},
                      {x.codes(),
                       x.scale(),
                       x.global_scale(),
                       w.codes(),
                       w.scale(),
                       w.global_scale(),
                       w.zero_point(),
                       index_of(args, problem.grouping.layout),
                       device_alpha,
                       {"bias", args.bias},
                       unless_in_place({"addend", args.addend}, args.out)},
                      report != nullptr));
  const char* operation = nullptr;
  NG_TRY(find_pairing(problem.x.format, problem.w.format, operation));
  if (args.fast_accumulation != 0 && problem.w.format.scales_sum()) {
    NG_TRY(may_accumulate_fast(call, problem.fast_accumulation));
  }

  const int device = args.x.codes.device;
  if (rows == 0 || problem.n == 0) return dispatch_nothing(operation, device, call, report);
  return dispatch(operation, problem, device, call, report);
}

Status matmul(const Args& args, const ng_call& call, ng_plan* report) {
  static constexpr MatmulForm kForm{
      .x = NG_OPERAND_NAMES("x"), .w = NG_OPERAND_NAMES("w"), .batched = true};
  return matmul_as(kForm, args, call, report);
}

}  // namespace ng::ops
