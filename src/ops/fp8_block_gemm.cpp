#include "ops/fp8_block_gemm.hpp"

#include <cinttypes>

#include "core/gemm_key.hpp"
#include "core/gemm_problem.hpp"
#include "core/tensor_checks.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

Status check_offset(const char* name, int32_t offset) {
  if (offset == 0 || offset == kScaleBlock / 2) return {};
  return invalid_argument("%s is %d; it should be 0 or 64", name, offset);
}

Status check_each(const ng_fp8_block_gemm_args& args) {
  NG_TRY(check_tensor({"x", args.x}, kBlockCodes, 2));
  NG_TRY(check_tensor({"x_scale", args.x_scale}, kBlockScales, 2));
  NG_TRY(check_tensor({"w", args.w}, kBlockCodes, 2));
  NG_TRY(check_tensor({"w_scale", args.w_scale}, kBlockScales, 2));
  NG_TRY(check_tensor({"bias", args.bias}, kOptionalFloats, 1));
  NG_TRY(check_tensor({"addend", args.addend}, kOptionalFloats, 2));
  NG_TRY(check_tensor({"out", args.out}, kFloats, 2));
  NG_TRY(check_offset("n_offset", args.n_offset));
  return check_offset("k_offset", args.k_offset);
}

int64_t block_rows(const ng_fp8_block_gemm_args& args) {
  const int64_t n = args.w.shape[0];
  return n == 0 ? 0 : ceil_div(n + args.n_offset, kScaleBlock);
}

GemmProblem as_problem(const ng_fp8_block_gemm_args& args) {
  return {.m = args.x.shape[0],
          .n = args.w.shape[0],
          .k = args.x.shape[1],
          .x = {as_matrix(args.x), as_matrix(args.x_scale), formats::kFp8Group},
          .w = {.codes = as_matrix(args.w),
                .scales = as_matrix(args.w_scale),
                .format = args.w_scale.shape[0] == block_rows(args) ? formats::kFp8Block
                                                                    : formats::kFp8Group,
                .row_offset = args.n_offset,
                .k_offset = args.k_offset},
          .epilogue = {.out = as_matrix(args.out),
                       .addend = as_matrix(args.addend),
                       .bias = as_matrix(args.bias),
                       .alpha = args.alpha == nullptr ? 1.0F : *args.alpha}};
}

bool is_packed(const ng_tensor& scales) { return scales.dtype == NG_INT32; }

Status check_w_scale(const ng_fp8_block_gemm_args& args, const GemmProblem& problem) {
  const int64_t* shape = args.w_scale.shape;
  const int64_t cols = stored_cols(args.w_scale, problem.w_scale_cols());
  if ((shape[0] == block_rows(args) || shape[0] == problem.n) && shape[1] == cols) return {};
  const std::string offset = args.n_offset + args.k_offset == 0
                                 ? ""
                                 : format(" at offset (%d, %d)", args.n_offset, args.k_offset);
  return invalid_argument("w_scale has shape [%" PRId64 ", %" PRId64 "]; for w of shape [%" PRId64
                          ", %" PRId64 "]%s it should be [%" PRId64 ", %" PRId64
                          "] with a scale for each 128 x 128 block, or "
                          "[%" PRId64 ", %" PRId64 "] with one for each row and 128 columns%s",
                          shape[0], shape[1], problem.n, problem.k, offset.c_str(),
                          block_rows(args), cols, problem.n, cols,
                          is_packed(args.w_scale) ? ", four to an int32" : "");
}

Status check_shapes(const ng_fp8_block_gemm_args& args, const GemmProblem& problem) {
  const int64_t m = problem.m;
  const int64_t n = problem.n;
  NG_TRY(check_shape({"w", args.w}, {n, problem.k}, "[N, K] with the K of x"));
  NG_TRY(check_shape(
      {"x_scale", args.x_scale}, {m, stored_cols(args.x_scale, problem.x_scale_cols())},
      is_packed(args.x_scale) ? "[M, ceil(K/512)] for packed scales" : "[M, ceil(K/128)]"));
  NG_TRY(check_w_scale(args, problem));
  NG_TRY(check_shape({"bias", args.bias}, {n}, "[N]"));
  NG_TRY(check_shape({"addend", args.addend}, {m, n}, "[M, N]"));
  return check_shape({"out", args.out}, {m, n}, "[M, N]");
}

}  // namespace

int64_t stored_cols(const ng_tensor& scales, int64_t blocks) {
  return is_packed(scales) ? ceil_div(blocks, 4) : blocks;
}

Status fp8_block_gemm(const ng_fp8_block_gemm_args& args, const ng_call& call, ng_plan* report) {
  NG_TRY(check_each(args));
  const GemmProblem problem = as_problem(args);
  NG_TRY(check_shapes(args, problem));

  // An addend that is the output is safe: each element is read before its one write.
  static constexpr ng_tensor kAbsent{};
  const ng_tensor& separate_addend = same_elements(args.out, args.addend) ? kAbsent : args.addend;
  NG_TRY(check_memory({{"out", args.out}},
                      {{"x", args.x},
                       {"x_scale", args.x_scale},
                       {"w", args.w},
                       {"w_scale", args.w_scale},
                       {"bias", args.bias},
                       {"addend", separate_addend}},
                      report != nullptr));

  if (problem.m == 0 || problem.n == 0) {
    return dispatch_nothing(kBlockGemm, args.x.device, call, report);
  }
  return dispatch(kBlockGemm, problem, args.x.device, call, report);
}

}  // namespace ng::ops
