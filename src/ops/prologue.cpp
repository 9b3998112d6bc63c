#include "ops/prologue.hpp"

#include <cfloat>
#include <cinttypes>

#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"

namespace ng::ops {
namespace {

Status read_norm(Argument x, const ng_norm& norm, PrologueProblem& problem) {
  const Argument weight{"norm.weight", norm.weight};
  const Argument residual{"residual", norm.residual};
  const Argument sum{"residual_out", norm.residual_out};
  NG_TRY(check_tensor(weight, kOptionalFloats, 1));
  if (residual.present() != sum.present()) {
    return invalid_argument("%s is absent; residual and residual_out should be given together",
                            sum.present() ? residual.name : sum.name);
  }
  if (!weight.present()) {
    return residual.present() ? invalid_argument("residual is given; it needs a norm") : Status{};
  }
  NG_TRY(check_shape(weight, {problem.cols}, "[K]"));
  for (const Argument& each : {residual, sum}) {
    if (!each.present()) continue;
    NG_TRY(check_tensor(each, {static_cast<ng_dtype>(x.tensor.dtype)}, 2));
    NG_TRY(check_shape(each, {problem.rows, problem.cols}, "the shape of x"));
  }
  Norm& into = problem.norm;
  into = {as_matrix(norm.weight), as_matrix(norm.residual), as_matrix(norm.residual_out)};
  if (norm.gemma != 0) into.weight_offset = 1;
  if (norm.eps != nullptr) into.eps = *norm.eps;
  if (into.eps >= 0 && into.eps <= FLT_MAX) return {};
  return invalid_argument("eps is %g; it should be finite, and 0 or more", into.eps);
}

Status read_positive(const char* name, const float* given, bool may_be_infinite, float& value) {
  if (given != nullptr) value = *given;
  if (value >= FLT_MIN && (may_be_infinite || value <= FLT_MAX)) return {};
  return invalid_argument("%s is %g; it should be positive%s", name, value,
                          may_be_infinite ? "" : " and finite");
}

Status read_scale(const ng_step_output& out, PrologueProblem& problem) {
  const Argument scale{"scale", out.scale};
  const Argument given{"given_scale", out.given_scale};
  const bool is_found = problem.scaling == Scaling::kGroup || problem.scaling == Scaling::kRow;
  NG_TRY(check_tensor(scale, {is_found ? NG_FLOAT32 : NG_ABSENT}, 2));
  NG_TRY(check_any_rank(given, {problem.scaling == Scaling::kGiven ? NG_FLOAT32 : NG_ABSENT}));
  problem.pow2_scales = out.pow2_scales != 0;
  if (problem.pow2_scales && !is_found) {
    return invalid_argument("pow2_scales is set; it should be so only where FP8 scales are found");
  }
  problem.scale = as_matrix(out.scale);
  if (problem.scaling == Scaling::kGroup) {
    const int width = 1 << problem.group_shift;
    return check_shape(scale, {problem.rows, ceil_div(problem.cols, width)}, "one for each group");
  }
  problem.scale.col_stride = 0;
  if (problem.scaling != Scaling::kGiven) return check_shape(scale, {problem.rows, 1}, "[M, 1]");
  problem.scale = {out.given_scale.data, NG_FLOAT32};
  if (element_count(given.tensor) == 1) return {};
  return invalid_argument("given_scale has %" PRId64 " elements; it should have 1",
                          element_count(given.tensor));
}

Status read_output(const ng_step_output& out, PrologueProblem& problem) {
  if (out.format == NG_FORMAT_FP8_ROW) {
    problem.scaling = out.given_scale.dtype == NG_ABSENT ? Scaling::kRow : Scaling::kGiven;
  } else if (out.format == NG_FORMAT_FP8_1X128 || out.format == NG_FORMAT_FP8_1X32) {
    problem.scaling = Scaling::kGroup;
    problem.group_shift = out.format == NG_FORMAT_FP8_1X32 ? 5 : 7;
  } else if (out.format != NG_FORMAT_16BIT) {
    return invalid_argument("format is %d; it should be 16BIT, FP8_ROW, FP8_1X128 or FP8_1X32",
                            out.format);
  }
  const Argument codes{"codes", out.codes};
  NG_TRY(check_tensor(codes, out.format == NG_FORMAT_16BIT ? kFloats : Dtypes{NG_FLOAT8_E4M3}, 2));
  NG_TRY(check_shape(codes, {problem.rows, problem.cols}, "[M, K]"));
  problem.out = as_matrix(out.codes);
  return read_scale(out, problem);
}

Status run_step(const ng_tensor& x, const ng_norm& norm, const ng_activation& activation,
                const ng_step_output& out, const ng_call& call, ng_plan* report) {
  PrologueProblem problem;
  NG_TRY(read_prologue({"x", x}, norm, activation, problem));
  NG_TRY(read_output(out, problem));
  const NormMemory memory(x, norm);
  NG_TRY(check_memory(
      {{"codes", out.codes}, {"scale", out.scale}, memory.sum},
      {memory.first(), memory.weight, memory.residual, {"given_scale", out.given_scale}},
      report != nullptr));
  if (problem.writes_nothing())
    return dispatch_nothing(problem.operation(), x.device, call, report);
  return dispatch(problem.operation(), problem, x.device, call, report);
}

}  // namespace

NormMemory::NormMemory(const ng_tensor& given_x, const ng_norm& norm)
    : x(unless_in_place({"x", given_x}, norm.residual_out)),
      weight{"norm.weight", norm.weight},
      residual(unless_in_place({"residual", norm.residual}, norm.residual_out)),
      sum{"residual_out", norm.residual_out} {}

Status read_activation(const ng_activation& given, Activation& activation) {
  if (given.function < NG_FUNCTION_NONE || given.function > NG_FUNCTION_RELU2) {
    return invalid_argument("activation.function is %d; it should be an ng_function, up to %d",
                            given.function, NG_FUNCTION_RELU2);
  }
  if (given.function == NG_FUNCTION_NONE) return {};
  activation.function = static_cast<ng_function>(given.function);
  activation.interleaved = given.interleaved != 0;
  if (activation.function == NG_FUNCTION_GPT_OSS) activation.limit = 7;
  NG_TRY(read_positive("limit", given.limit, true, activation.limit));
  NG_TRY(read_positive("alpha", given.alpha, false, activation.alpha));
  NG_TRY(read_positive("beta", given.beta, false, activation.beta));
  NG_TRY(read_positive("linear_beta", given.linear_beta, true, activation.linear_beta));
  activation.inverse_beta = 1 / activation.beta;
  activation.inverse_linear_beta = 1 / activation.linear_beta;
  if (activation.has_gate() || (!activation.interleaved && activation.limit == INFINITY)) return {};
  return invalid_argument("%s is set; it should not be for an activation without a gate",
                          activation.interleaved ? "interleaved" : "limit");
}

Status read_prologue(Argument x, const ng_norm& norm, const ng_activation& activation,
                     PrologueProblem& problem) {
  NG_TRY(check_tensor(x, kFloats, 2));
  problem.x = as_matrix(x.tensor);
  problem.rows = x.tensor.shape[0];
  problem.cols = static_cast<int>(x.tensor.shape[1]);
  NG_TRY(read_norm(x, norm, problem));
  if (problem.is_norm() && activation.function != NG_FUNCTION_NONE) {
    return invalid_argument("a norm and an activation are given; there should be at most one");
  }
  NG_TRY(read_activation(activation, problem.activation));
  if (activation.function == NG_FUNCTION_NONE || !problem.activation.has_gate()) return {};
  if (problem.cols % 2 != 0) {
    return invalid_argument("%s has %d columns; it should have an even number, for gate and up",
                            x.name, problem.cols);
  }
  problem.cols /= 2;
  return {};
}

Status rms_norm(const ng_rms_norm_args& args, const ng_call& call, ng_plan* report) {
  NG_TRY(check_tensor({"norm.weight", args.norm.weight}, kFloats, 1));
  return run_step(args.x, args.norm, {}, args.out, call, report);
}

Status activate(const ng_activate_args& args, const ng_call& call, ng_plan* report) {
  if (args.activation.function == NG_FUNCTION_NONE) {
    return invalid_argument("the activation is 0, which is none; it should be an ng_function");
  }
  return run_step(args.x, {}, args.activation, args.out, call, report);
}

}  // namespace ng::ops
