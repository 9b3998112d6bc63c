// A call of every operation of the C API, for any sizes. No tensor has data.
#pragma once

#include <algorithm>
#include <functional>

#include "api_support.hpp"

namespace ng::testing::every {

inline constexpr ng_dtype kFp8 = NG_FLOAT8_E4M3;

struct Sizes {
  int64_t g, m, n, k;
};

// Dense, with strides that stop growing where they would overflow.
inline ng_tensor dense(ng_dtype dtype, std::initializer_list<int64_t> shape) {
  ng_tensor tensor{};
  tensor.dtype = dtype;
  tensor.device = NG_CPU;
  tensor.ndim = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, tensor.shape);
  int64_t stride = 1;
  for (int dim = tensor.ndim - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    if (__builtin_mul_overflow(stride, tensor.shape[dim], &stride)) stride = INT64_MAX;
  }
  return tensor;
}

inline int64_t blocks(int64_t extent) { return (extent - 1) / 128 + 1; }
inline int32_t narrow(int64_t value) {
  return static_cast<int32_t>(std::min<int64_t>(value, INT32_MAX));
}

// Plans a call, or runs it if there is no plan.
using Operation = std::function<ng_status(const Sizes&, ng_plan*, const char* kernel)>;

template <class Args, class Fill>
Operation of(ng_status (*run)(const Args*, const ng_call*),
             ng_status (*plan)(const Args*, const ng_call*, ng_plan*), Fill fill) {
  return [=](const Sizes& sizes, ng_plan* report, const char* kernel) {
    Args args{};
    args.size = sizeof(args);
    fill(args, sizes);
    const ng_call call = forcing(kernel);
    return report == nullptr ? run(&args, &call) : plan(&args, &call, report);
  };
}

void fill_product(auto& args, Sizes s, ng_dtype dtype) {
  args.x = dense(dtype, {s.m, s.k});
  args.w = dense(dtype, {s.n, s.k});
  args.out = dense(NG_BFLOAT16, {s.m, s.n});
}

void fill_lora(auto& args, Sizes s) {
  args.batch.starts = args.batch.lengths = args.batch.slots = dense(NG_INT32, {s.g});
  args.batch.ranks = dense(NG_INT32, {s.g});
  args.batch.segments = narrow(s.g);
  args.weights = dense(NG_BFLOAT16, {s.g, s.n, s.k});
  args.out = dense(NG_BFLOAT16, {s.m, s.n});
}

void fill_fp8_conversion(auto& args, Sizes s) {
  args.codes = dense(kFp8, {s.g, s.m, s.k});
  args.scale = dense(NG_FLOAT32, {s.g, s.m, blocks(s.k)});
  args.granularity = NG_PER_GROUP;
  args.block_size = 128;
}

void fill_nvfp4_conversion(auto& args, Sizes s) {
  args.codes = dense(NG_UINT8, {s.g, s.m, s.k / 2});
  args.scale = dense(NG_UINT8, {s.g, s.m, s.k / 16});
  args.global_scale = dense(NG_FLOAT32, {});
  args.layout = NG_SCALES_LINEAR;
}

inline std::vector<std::pair<const char*, Operation>> operations() {
  const auto block = [](auto& args, Sizes s) {
    fill_product(args, s, kFp8);
    args.x_scale = dense(NG_FLOAT32, {s.m, blocks(s.k)});
    args.w_scale = dense(NG_INT32, {s.n, (blocks(s.k) + 3) / 4});
  };
  const auto scaled = [](auto& args, Sizes s) {
    fill_product(args, s, kFp8);
    args.x_scale = dense(NG_FLOAT32, {s.m});
    args.w_scale = dense(NG_FLOAT32, {s.n});
  };
  const auto wide = [](auto& args, Sizes s) { fill_product(args, s, NG_BFLOAT16); };
  const auto grouped = [](auto& args, Sizes s) {
    fill_product(args, s, kFp8);
    args.x_scale = dense(NG_FLOAT32, {s.m, blocks(s.k)});
    args.w = dense(kFp8, {s.g, s.n, s.k});
    args.w_scale = dense(NG_FLOAT32, {s.g, blocks(s.n), blocks(s.k)});
    args.indices = dense(NG_INT32, {s.m});
  };
  const auto per_block = [=](auto& args, Sizes s) {
    block(args, s);
    args.w_scale = dense(NG_FLOAT32, {blocks(s.n), blocks(s.k)});
  };
  const auto experts = [](auto& args, Sizes s) {
    args.x = args.out = dense(NG_BFLOAT16, {s.m, s.k});
    args.expert_ids = dense(NG_INT32, {s.m, 1});
    args.expert_weights = dense(NG_FLOAT32, {s.m, 1});
    args.w_gate_up = dense(kFp8, {s.g, s.n, s.k});
    args.w_gate_up_scale = dense(NG_FLOAT32, {s.g, blocks(s.n), blocks(s.k)});
    args.w_down = dense(kFp8, {s.g, s.k, s.n / 2});
    args.w_down_scale = dense(NG_FLOAT32, {s.g, blocks(s.k), blocks(s.n / 2)});
  };
  const auto nvfp4 = [](auto& args, Sizes s) {
    args.x = dense(NG_UINT8, {s.g, s.m, s.k / 2});
    args.x_scale = dense(NG_UINT8, {s.g, s.m, s.k / 16});
    args.w = dense(NG_UINT8, {s.n, s.k / 2});
    args.w_scale = dense(NG_UINT8, {s.n, s.k / 16});
    args.out = dense(NG_BFLOAT16, {s.g, s.m, s.n});
    args.x_scale_layout = args.w_scale_layout = NG_SCALES_LINEAR;
  };
  const auto weight_only = [=](auto& args, Sizes s) {
    nvfp4(args, s);
    args.x = dense(NG_BFLOAT16, {s.g, s.m, s.k});
    args.x_scale = {};
  };
  const auto fp4_weights = [](int64_t groups, int64_t n, int64_t k) {
    ng_operand w{};
    w.codes = dense(NG_UINT8, {groups, n, k / 2});
    w.scale = dense(NG_UINT8, {groups, n, k / 16});
    w.global_scale = dense(NG_FLOAT32, {groups});
    w.format = NG_FORMAT_NVFP4;
    w.scale_layout = NG_SCALES_LINEAR;
    return w;
  };
  const auto matmul = [=](auto& args, Sizes s) {
    args.x.codes = dense(NG_BFLOAT16, {s.m, s.k});
    args.w = fp4_weights(s.g, s.n, s.k);
    args.offsets = dense(NG_INT32, {s.g});
    args.out = dense(NG_BFLOAT16, {s.m, s.n});
  };
  const auto linear = [](auto& args, Sizes s) {
    args.x = dense(NG_BFLOAT16, {s.m, s.k});
    args.w.codes = dense(kFp8, {s.n, s.k});
    args.w.scale = dense(NG_FLOAT32, {blocks(s.n), blocks(s.k)});
    args.w.format = NG_FORMAT_FP8_128X128;
    args.out = dense(NG_BFLOAT16, {s.m, s.n});
  };
  const auto mlp = [](auto& args, Sizes s) {
    args.x = args.out = dense(NG_BFLOAT16, {s.m, s.k});
    args.norm.weight = dense(NG_BFLOAT16, {s.k});
    args.w_gate_up.codes = dense(NG_BFLOAT16, {s.n, s.k});
    args.activation.function = NG_FUNCTION_RELU2;
    args.w_down.codes = dense(NG_BFLOAT16, {s.k, s.n});
  };
  const auto step = [](auto& args, Sizes s) {
    args.x = dense(NG_BFLOAT16, {s.m, s.k});
    args.out.codes = dense(kFp8, {s.m, s.k});
    args.out.scale = dense(NG_FLOAT32, {s.m, blocks(s.k)});
    args.out.format = NG_FORMAT_FP8_1X128;
  };
  const auto norm = [=](auto& args, Sizes s) {
    step(args, s);
    args.norm.weight = dense(NG_BFLOAT16, {s.k});
  };
  const auto activate = [=](auto& args, Sizes s) {
    step(args, s);
    args.activation.function = NG_FUNCTION_RELU2;
  };
  const auto moe = [=](auto& args, Sizes s) {
    args.x = args.out = dense(NG_BFLOAT16, {s.m, s.k});
    args.expert_ids = dense(NG_INT32, {s.m, 1});
    args.expert_weights = dense(NG_FLOAT32, {s.m, 1});
    args.w_gate_up = fp4_weights(s.g, s.n, s.k);
    args.w_down = fp4_weights(s.g, s.k, s.n / 2);
  };
  const auto lora_linear = [=](auto& args, Sizes s) {
    linear(args, s);
    ng_lora_batch& batch = args.lora.batch;
    batch.starts = batch.lengths = batch.slots = batch.ranks = dense(NG_INT32, {s.g});
    batch.segments = narrow(s.g);
    args.lora.a = dense(NG_BFLOAT16, {s.g, 16, s.k});
    args.lora.b = dense(NG_BFLOAT16, {s.g, s.n, 16});
    args.lora.scalings = dense(NG_FLOAT32, {s.g});
  };
  const auto lora_moe = [=](auto& args, Sizes s) {
    moe(args, s);
    args.adapters = dense(NG_INT32, {s.m});
    args.gate_up_lora = {dense(NG_BFLOAT16, {4, s.g, 32, s.k}), dense(NG_BFLOAT16, {4, 1, s.n, 16}),
                         dense(NG_FLOAT32, {4}), dense(NG_INT32, {4})};
  };
  const auto route = [](auto& args, Sizes s) {
    args.x = dense(NG_BFLOAT16, {s.m, s.k});
    args.weight = dense(NG_BFLOAT16, {s.n, s.k});
    args.expert_ids = dense(NG_INT32, {s.m, 1});
    args.expert_weights = dense(NG_FLOAT32, {s.m, 1});
  };
  const auto quantize = [](auto& args, Sizes s) {
    fill_fp8_conversion(args, s);
    args.x = dense(NG_FLOAT32, {s.g, s.m, s.k});
  };
  const auto dequantize = [](auto& args, Sizes s) {
    fill_fp8_conversion(args, s);
    args.out = dense(NG_FLOAT32, {s.g, s.m, s.k});
  };
  const auto pack = [](auto& args, Sizes s) {
    fill_nvfp4_conversion(args, s);
    args.x = dense(NG_FLOAT32, {s.g, s.m, s.k});
  };
  const auto unpack = [](auto& args, Sizes s) {
    fill_nvfp4_conversion(args, s);
    args.out = dense(NG_FLOAT32, {s.g, s.m, s.k});
  };
  const auto convert = [](auto& args, Sizes s) {
    args.scale = args.out = dense(NG_UINT8, {s.g, s.m, s.k});
    args.batch = narrow(s.g);
    args.rows = narrow(s.m);
    args.columns = narrow(s.k);
    args.layout = args.out_layout = NG_SCALES_LINEAR;
  };
  const auto shrink = [](auto& args, Sizes s) {
    fill_lora(args, s);
    args.x = dense(NG_BFLOAT16, {s.m, s.k});
    args.slices = 1;
  };
  const auto expand = [=](auto& args, Sizes s) {
    shrink(args, s);
    args.scalings = dense(NG_FLOAT32, {s.g});
  };
  const auto lookup = [](auto& args, Sizes s) {
    fill_lora(args, s);
    args.ids = dense(NG_INT32, {s.m});
    args.vocabulary = narrow(s.k);
  };
  return {
      {"block", of(ng_fp8_block_gemm, ng_fp8_block_gemm_plan, block)},
      {"block, scales per block", of(ng_fp8_block_gemm, ng_fp8_block_gemm_plan, per_block)},
      {"scaled", of(ng_fp8_scaled_gemm, ng_fp8_scaled_gemm_plan, scaled)},
      {"gemm", of(ng_gemm, ng_gemm_plan, wide)},
      {"grouped", of(ng_fp8_grouped_gemm, ng_fp8_grouped_gemm_plan, grouped)},
      {"experts", of(ng_fp8_experts, ng_fp8_experts_plan, experts)},
      {"nvfp4", of(ng_nvfp4_gemm, ng_nvfp4_gemm_plan, nvfp4)},
      {"weight-only nvfp4", of(ng_nvfp4_gemm, ng_nvfp4_gemm_plan, weight_only)},
      {"matmul", of(ng_matmul, ng_matmul_plan, matmul)},
      {"linear", of(ng_linear, ng_linear_plan, linear)},
      {"linear with adapters", of(ng_linear, ng_linear_plan, lora_linear)},
      {"moe with adapters", of(ng_moe, ng_moe_plan, lora_moe)},
      {"mlp", of(ng_mlp, ng_mlp_plan, mlp)},
      {"rms_norm", of(ng_rms_norm, ng_rms_norm_plan, norm)},
      {"activate", of(ng_activate, ng_activate_plan, activate)},
      {"moe", of(ng_moe, ng_moe_plan, moe)},
      {"route", of(ng_route, ng_route_plan, route)},
      {"quantize", of(ng_quantize_fp8, ng_quantize_fp8_plan, quantize)},
      {"dequantize", of(ng_dequantize_fp8, ng_dequantize_fp8_plan, dequantize)},
      {"quantize nvfp4", of(ng_quantize_nvfp4, ng_quantize_nvfp4_plan, pack)},
      {"dequantize nvfp4", of(ng_dequantize_nvfp4, ng_dequantize_nvfp4_plan, unpack)},
      {"convert", of(ng_convert_nvfp4_scales, ng_convert_nvfp4_scales_plan, convert)},
      {"shrink", of(ng_lora_shrink, ng_lora_shrink_plan, shrink)},
      {"expand", of(ng_lora_expand, ng_lora_expand_plan, expand)},
      {"lookup", of(ng_lora_lookup, ng_lora_lookup_plan, lookup)},
  };
}

inline ng_plan new_plan() {
  ng_plan plan{};
  plan.size = sizeof(plan);
  return plan;
}

}  // namespace ng::testing::every
