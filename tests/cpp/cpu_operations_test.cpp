// The CPU code that only whole operations reach, on tensors without slack for a sanitizer's sake.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "api_support.hpp"
#include "core/formats.hpp"

namespace ng::testing {
namespace {

TEST(CpuOperations, TheExpertLayerWeighsItsLocalExperts) {
  constexpr int kTokens = 11;
  constexpr int kHidden = 144;
  constexpr int kInner = 128;
  const std::vector<float> x(kTokens * kHidden, 1);
  const std::vector<uint8_t> gate_up(2 * 2 * kInner * kHidden, float_to_e4m3(1));
  const std::vector<uint8_t> down(2 * kHidden * kInner, float_to_e4m3(1));
  const std::vector<float> gate_up_scale(2 * 2 * 2, 2.0F / kHidden);
  const std::vector<float> down_scale{1.0F / kInner, 1.0F / kInner, 4.0F / kInner, 4.0F / kInner};
  std::vector<int32_t> ids(kTokens * 2, 0);
  for (int token = 0; token < kTokens; ++token) ids[2 * token + 1] = token % 3 * 2 - 1;
  const std::vector<float> weights(ids.size(), 0.5F);
  std::vector<float> out(x.size(), NAN);

  ng_fp8_experts_args args{};
  args.size = sizeof args;
  args.x = view(x.data(), NG_FLOAT32, {kTokens, kHidden});
  args.expert_ids = view(ids.data(), NG_INT32, {kTokens, 2});
  args.expert_weights = view(weights.data(), NG_FLOAT32, {kTokens, 2});
  args.w_gate_up = view(gate_up.data(), NG_FLOAT8_E4M3, {2, 2 * kInner, kHidden});
  args.w_gate_up_scale = view(gate_up_scale.data(), NG_FLOAT32, {2, 2, 2});
  args.w_down = view(down.data(), NG_FLOAT8_E4M3, {2, kHidden, kInner});
  args.w_down_scale = view(down_scale.data(), NG_FLOAT32, {2, 2, 1});
  args.out = view(out.data(), NG_FLOAT32, {kTokens, kHidden});
  std::vector<uint8_t> scratch(narrowgemm::plan(args).scratch_bytes);
  ng_call call = forcing(nullptr);
  call.scratch = scratch.data();
  call.scratch_bytes = scratch.size();
  ASSERT_EQ(ng_fp8_experts(&args, &call), NG_OK) << ng_last_error();

  // Gate and up are both 2. Of the second choices, -1 and 3 are no expert.
  const float activation = 4 / (1 + std::exp(-2.0F));
  for (size_t i = 0; i < out.size(); ++i) {
    const float expected = activation * (i / kHidden % 3 == 1 ? 2.5F : 0.5F);
    ASSERT_NEAR(out[i], expected, expected / 128) << i;
  }
}

TEST(CpuOperations, Nvfp4DecodesUnderConvertedScales) {
  constexpr int kRows = 5;
  constexpr int kBlocks = 3;
  const std::vector<uint8_t> codes(kRows * kBlocks * 8, 0xF2);  // 1, then -6.
  std::vector<uint8_t> linear(kRows * kBlocks);
  for (size_t i = 0; i < linear.size(); ++i) linear[i] = float_to_e4m3(static_cast<float>(i));
  std::vector<uint8_t> tiled(512);
  std::vector<float> out(2 * codes.size(), NAN);

  ng_convert_nvfp4_scales_args convert{};
  convert.size = sizeof convert;
  convert.scale = view(linear.data(), NG_UINT8, {kRows, kBlocks});
  convert.out = view(tiled.data(), NG_UINT8, {128, 4});
  convert.batch = 1;
  convert.rows = kRows;
  convert.columns = kBlocks;
  convert.layout = NG_SCALES_LINEAR;
  convert.out_layout = NG_SCALES_128X4;
  ASSERT_EQ(ng_convert_nvfp4_scales(&convert, nullptr), NG_OK) << ng_last_error();

  ng_dequantize_nvfp4_args decode{};
  decode.size = sizeof decode;
  decode.codes = view(codes.data(), NG_UINT8, {kRows, kBlocks * 8});
  decode.scale = convert.out;
  decode.out = view(out.data(), NG_FLOAT32, {kRows, kBlocks * 16});
  decode.layout = NG_SCALES_128X4;
  ASSERT_EQ(ng_dequantize_nvfp4(&decode, nullptr), NG_OK) << ng_last_error();
  for (int i = 0; i < std::ssize(out); ++i) ASSERT_EQ(out[i], i / 16 * (i % 2 == 0 ? 1 : -6)) << i;
}

}  // namespace
}  // namespace ng::testing
