#include "ops/short_forms.hpp"

#include "ops/matmul.hpp"
#include "ops/moe.hpp"

// The C structs have no default initialisers, and zero is right for all that is left out.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace ng::ops {
namespace {

constexpr OperandNames kX{"x", "x_scale", "x_scale_layout"};
constexpr OperandNames kW{"w", "w_scale", "w_scale_layout"};

constexpr OperandNames block_weight_names(const char* codes, const char* scale) {
  return {.codes = codes,
          .scale = scale,
          .row_offset = "n_offset",
          .k_offset = "k_offset",
          .other_scale_shape = "; or it may have a row for each row of the weights"};
}

// The scales' shape tells the format. Neither tensor is checked yet.
ng_operand block_weights(const ng_tensor& codes, const ng_tensor& scale, int row_dim) {
  const bool by_row = codes.shape[row_dim] > 1 && scale.shape[row_dim] == codes.shape[row_dim];
  return {.codes = codes,
          .scale = scale,
          .format = by_row ? NG_FORMAT_FP8_1X128 : NG_FORMAT_FP8_128X128};
}

}  // namespace

Status gemm(const ng_gemm_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MatmulForm kForm{kX, kW};
  if (args.w.dtype != args.x.dtype) {
    NG_TRY(check_tensor({"x", args.x}, {NG_FLOAT16, NG_BFLOAT16}, 2));
    return check_tensor({"w", args.w}, {static_cast<ng_dtype>(args.x.dtype)}, 2);
  }
  return matmul_as(kForm, {.x = {args.x}, .w = {args.w}, .bias = args.bias, .out = args.out}, call,
                   report);
}

Status fp8_scaled_gemm(const ng_fp8_scaled_gemm_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MatmulForm kForm{kX, kW};
  const ng_matmul_args whole{
      .x = {.codes = args.x, .scale = args.x_scale, .format = NG_FORMAT_FP8_ROW},
      .w = {.codes = args.w, .scale = args.w_scale, .format = NG_FORMAT_FP8_ROW},
      .bias = args.bias,
      .out = args.out,
      .fast_accumulation = args.fast_accumulation};
  return matmul_as(kForm, whole, call, report);
}

Status fp8_block_gemm(const ng_fp8_block_gemm_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MatmulForm kForm{kX, block_weight_names("w", "w_scale")};
  ng_matmul_args whole{.x = {.codes = args.x, .scale = args.x_scale, .format = NG_FORMAT_FP8_1X128},
                       .w = block_weights(args.w, args.w_scale, 0),
                       .bias = args.bias,
                       .addend = args.addend,
                       .out = args.out,
                       .alpha = args.alpha};
  whole.w.row_offset = args.n_offset;
  whole.w.k_offset = args.k_offset;
  return matmul_as(kForm, whole, call, report);
}

Status fp8_grouped_gemm(const ng_fp8_grouped_gemm_args& args, const ng_call& call,
                        ng_plan* report) {
  static constexpr MatmulForm kForm{
      .x = kX, .w = block_weight_names("w", "w_scale"), .grouped = true};
  const ng_matmul_args whole{
      .x = {.codes = args.x, .scale = args.x_scale, .format = NG_FORMAT_FP8_1X128},
      .w = block_weights(args.w, args.w_scale, 1),
      .offsets = args.offsets,
      .counts = args.counts,
      .indices = args.indices,
      .out = args.out,
      .alignment = args.alignment,
      .zero_gaps = args.zero_gaps,
      .expected_rows = args.expected_rows};
  return matmul_as(kForm, whole, call, report);
}

Status nvfp4_gemm(const ng_nvfp4_gemm_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MatmulForm kForm{.x = kX, .w = kW, .batched = true, .device_alpha = "alpha"};
  NG_TRY(check_any_rank({"x", args.x}, {NG_UINT8, NG_FLOAT16, NG_BFLOAT16}));
  const ng_matmul_args whole{
      .x = {.codes = args.x,
            .scale = args.x_scale,
            .format = args.x.dtype == NG_UINT8 ? NG_FORMAT_NVFP4 : NG_FORMAT_16BIT,
            .scale_layout = args.x_scale_layout},
      .w = {.codes = args.w,
            .scale = args.w_scale,
            .format = NG_FORMAT_NVFP4,
            .scale_layout = args.w_scale_layout},
      .bias = args.bias,
      .device_alpha = args.device_alpha,
      .out = args.out,
      .alpha = args.alpha};
  return matmul_as(kForm, whole, call, report);
}

Status fp8_experts(const ng_fp8_experts_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MoeForm kForm{block_weight_names("w_gate_up", "w_gate_up_scale"),
                                 block_weight_names("w_down", "w_down_scale")};
  const ng_moe_args whole{.x = args.x,
                          .expert_ids = args.expert_ids,
                          .expert_weights = args.expert_weights,
                          .w_gate_up = block_weights(args.w_gate_up, args.w_gate_up_scale, 1),
                          .w_down = block_weights(args.w_down, args.w_down_scale, 1),
                          .out = args.out,
                          .first_expert = args.first_expert,
                          .expected_rows = args.expected_rows};
  return moe_as(kForm, whole, call, report);
}

}  // namespace ng::ops
