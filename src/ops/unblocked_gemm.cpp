#include "ops/unblocked_gemm.hpp"

#include <algorithm>

#include "core/gemm_key.hpp"
#include "core/gemm_problem.hpp"
#include "core/settings.hpp"
#include "core/tensor_checks.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

// Checks x, w, bias and out, which both operations have, and starts the problem with them.
template <class Args>
Status read_product(const Args& args, Dtypes operands, GemmProblem& problem) {
  NG_TRY(check_tensor({"x", args.x}, operands, 2));
  NG_TRY(check_tensor({"w", args.w}, {static_cast<ng_dtype>(args.x.dtype)}, 2));
  NG_TRY(check_tensor({"bias", args.bias}, kOptionalFloats, 1));
  NG_TRY(check_tensor({"out", args.out}, kFloats, 2));
  problem.m = args.x.shape[0];
  problem.n = args.w.shape[0];
  problem.k = args.x.shape[1];
  problem.x.codes = as_matrix(args.x);
  problem.w.codes = as_matrix(args.w);
  problem.epilogue.out = as_matrix(args.out);
  problem.epilogue.bias = as_matrix(args.bias);
  NG_TRY(check_shape({"w", args.w}, {problem.n, problem.k}, "[N, K] with the K of x"));
  NG_TRY(check_shape({"bias", args.bias}, {problem.n}, "[N]"));
  return check_shape({"out", args.out}, {problem.m, problem.n}, "[M, N]");
}

// One scale for each of `rows`, or one for all. A row vector is refused: beside a square operand it
// could as well be a scale for each column.
Status read_scales(Argument argument, int64_t rows, const char* meaning, Matrix& column) {
  const ng_tensor& scales = argument.tensor;
  NG_TRY(check_tensor(argument, {NG_FLOAT32}, std::clamp(scales.ndim, 0, 2)));
  const bool is_single = std::all_of(scales.shape, scales.shape + scales.ndim,
                                     [](int64_t extent) { return extent == 1; });
  if (!is_single) {
    NG_TRY(scales.ndim == 1 ? check_shape(argument, {rows}, meaning)
                            : check_shape(argument, {rows, 1}, meaning));
  }
  column = {.data = scales.data,
            .dtype = NG_FLOAT32,
            .row_stride = is_single ? 0 : scales.strides[0],
            .col_stride = 1};
  return {};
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

Status run(const char* operation, const GemmProblem& problem, int device, const ng_call& call,
           ng_plan* report) {
  if (problem.m == 0 || problem.n == 0) return dispatch_nothing(operation, device, call, report);
  return dispatch(operation, problem, device, call, report);
}

}  // namespace

Status fp8_scaled_gemm(const ng_fp8_scaled_gemm_args& args, const ng_call& call, ng_plan* report) {
  GemmProblem problem;
  problem.x.format = problem.w.format = formats::kFp8Row;
  NG_TRY(read_product(args, {NG_FLOAT8_E4M3}, problem));
  const Argument x_scale{"x_scale", args.x_scale};
  const Argument w_scale{"w_scale", args.w_scale};
  NG_TRY(read_scales(x_scale, problem.m, "a scale for each row of x, or hold a single one",
                     problem.x.scales));
  NG_TRY(read_scales(w_scale, problem.n, "a scale for each row of w, or hold a single one",
                     problem.w.scales));
  NG_TRY(check_memory({{"out", args.out}},
                      {{"x", args.x}, x_scale, {"w", args.w}, w_scale, {"bias", args.bias}},
                      report != nullptr));
  if (args.fast_accumulation != 0) NG_TRY(may_accumulate_fast(call, problem.fast_accumulation));
  return run("fp8_scaled_gemm", problem, args.x.device, call, report);
}

Status gemm(const ng_gemm_args& args, const ng_call& call, ng_plan* report) {
  GemmProblem problem;
  NG_TRY(read_product(args, {NG_FLOAT16, NG_BFLOAT16}, problem));
  NG_TRY(check_memory({{"out", args.out}}, {{"x", args.x}, {"w", args.w}, {"bias", args.bias}},
                      report != nullptr));
  problem.x.format = problem.w.format =
      args.x.dtype == NG_BFLOAT16 ? formats::kBf16 : formats::kF16;
  return run("gemm", problem, args.x.device, call, report);
}

}  // namespace ng::ops
