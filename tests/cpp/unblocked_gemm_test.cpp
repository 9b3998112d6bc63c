// The per-channel FP8 and the 16-bit GEMM through the C API.
#include <algorithm>
#include <array>

#include "api_support.hpp"
#include "core/formats.hpp"

namespace ng::testing {
namespace {

constexpr std::array<float, 6> kX{1, 2, 3, -1, 0, 4};
constexpr std::array<float, 6> kW{1, 1, 1, 2, 0, -1};
constexpr std::array<float, 2> kBias{0.5F, 100};

template <class Code>
std::array<Code, 6> encode(const std::array<float, 6>& values, Code (*round)(float)) {
  std::array<Code, 6> codes{};
  std::ranges::transform(values, codes.begin(), round);
  return codes;
}

TEST(UnblockedGemm, ScalesApplyByRowOrToAll) {
  const auto x = encode(kX, float_to_e4m3);
  const auto w = encode(kW, float_to_e4m3);
  const std::array<float, 2> scales{2, 0.25F};
  std::array<float, 4> out{};
  ng_fp8_scaled_gemm_args args{};
  args.x = view(x.data(), NG_FLOAT8_E4M3, {2, 3});
  args.x_scale = view(scales.data(), NG_FLOAT32, {2});
  args.w = view(w.data(), NG_FLOAT8_E4M3, {2, 3});
  args.w_scale = view(scales.data(), NG_FLOAT32, {2, 1});
  args.bias = view(kBias.data(), NG_FLOAT32, {2});
  args.out = view(out.data(), NG_FLOAT32, {2, 2});
  narrowgemm::run(args);
  EXPECT_EQ(out, (std::array{24.5F, 99.5F, 2.0F, 99.625F}));

  args.x_scale = view(scales.data(), NG_FLOAT32, {});
  narrowgemm::run(args);
  EXPECT_EQ(out, (std::array{24.5F, 99.5F, 12.5F, 97.0F}));

  args.size = sizeof(args);
  args.x_scale.ndim = -1;
  EXPECT_TRUE(fails_with(ng_fp8_scaled_gemm(&args, nullptr), "x_scale has -1 dimensions"));
  args.x_scale = {};
  EXPECT_TRUE(fails_with(ng_fp8_scaled_gemm(&args, nullptr), "x_scale is absent"));
}

TEST(UnblockedGemm, OperandsShareOne16BitType) {
  const auto x = encode(kX, float_to_bf16);
  const auto w = encode(kW, float_to_bf16);
  std::array<float, 4> out{};
  ng_gemm_args args{};
  args.size = sizeof(args);
  args.x = view(x.data(), NG_BFLOAT16, {2, 3});
  args.w = view(w.data(), NG_BFLOAT16, {2, 3});
  args.bias = view(kBias.data(), NG_FLOAT32, {2});
  args.out = view(out.data(), NG_FLOAT32, {2, 2});
  narrowgemm::run(args);
  EXPECT_EQ(out, (std::array{6.5F, 99.0F, 3.5F, 94.0F}));

  args.w.dtype = NG_FLOAT16;
  EXPECT_TRUE(fails_with(ng_gemm(&args, nullptr), "w has dtype float16; it should be bfloat16"));
}

}  // namespace
}  // namespace ng::testing
