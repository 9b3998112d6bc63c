// ng_linear and ng_mlp, in a scratch of exactly the size that its plan gives.
#include "matmul_support.hpp"

namespace ng::testing {
namespace {

constexpr int kM = 5;
constexpr int kN = 24;
constexpr int kK = 160;

// The elements of x are values of E2M1, and each 16 have a 6. So no quantiser rounds any.
struct Layer {
  Layer(const Kind& kind, ng_activations activations) : w(kind, kNoStack, kN, kK, 1) {
    std::mt19937 random(2);
    for (int i = 0; i < kM * kK; ++i) {
      const float size = std::ldexp(1.0F, (i / kK + i % kK / 128) % 3);
      x.push_back(size * (i % 16 == 0 ? 6 : static_cast<float>(random() % 9) - 4));
    }
    args.size = sizeof(args);
    args.x = view(x.data(), NG_FLOAT32, {kM, kK});
    args.w = w.operand();
    args.out = view(out.data(), NG_FLOAT32, {kM, kN});
    args.activations = activations;
  }

  std::vector<float> expected() const {
    std::vector<float> sums(out.size());
    for (int i = 0; i < kM * kN; ++i) {
      for (int k = 0; k < kK; ++k) {
        sums[i] += x[i / kN * kK + k] * static_cast<float>(w.at(0, i % kN, k));
      }
    }
    return sums;
  }

  Stored w;
  std::vector<float> x;
  std::vector<float> out = std::vector<float>(size_t{kM} * kN, -7);
  ng_linear_args args{};
};

TEST(Linear, ScalesThatAreFoundGiveExactSums) {
  for (const Kind& kind : {kRow, kGroup, kBlock}) {
    for (const ng_activations activations :
         {NG_ACTIVATIONS_DEFAULT, NG_ACTIVATIONS_FP8_TOKEN, NG_ACTIVATIONS_FP8_TENSOR}) {
      Layer layer(kind, activations);
      layer.args.pow2_scales = 1;
      run_with_scratch(layer.args);
      EXPECT_EQ(layer.out, layer.expected()) << kind.name << ", activations " << activations;
    }
  }
}

TEST(Linear, AGivenScaleGivesExactSums) {
  const float scale = 0.5F;
  for (const Kind& kind : {kRow, kBlock, kFp4, kFp4Linear}) {
    Layer layer(kind, NG_ACTIVATIONS_DEFAULT);
    layer.args.input_scale = view(&scale, NG_FLOAT32, {});
    run_with_scratch(layer.args);
    EXPECT_EQ(layer.out, layer.expected()) << kind.name;
  }
}

TEST(Mlp, HasTheBitsOfTwoLayersAndSumsInPlace) {
  const std::vector<float> weight(kK, 0.5F);
  for (const Kind& kind : {kRow, kBlock}) {
    Layer first(kind, NG_ACTIVATIONS_DEFAULT);
    std::vector<float> residual(first.x.size(), 1);
    std::vector<float> sum(residual.size());
    first.args.norm.weight = view(weight.data(), NG_FLOAT32, {kK});
    first.args.norm.residual = view(residual.data(), NG_FLOAT32, {kM, kK});
    first.args.norm.residual_out = view(sum.data(), NG_FLOAT32, {kM, kK});
    run_with_scratch(first.args);

    const Stored down(kind, kNoStack, kK, kN / 2, 3);
    std::vector<float> expected(sum.size());
    ng_linear_args second{};
    second.size = sizeof(second);
    second.x = first.args.out;
    second.activation.function = NG_FUNCTION_GPT_OSS;
    second.w = down.operand();
    second.addend = first.args.norm.residual_out;
    second.out = view(expected.data(), NG_FLOAT32, {kM, kK});
    run_with_scratch(second);

    std::vector<float> out(sum.size(), -7);
    ng_mlp_args args{};
    args.size = sizeof(args);
    args.x = first.args.x;
    args.norm = first.args.norm;
    args.norm.residual_out = args.norm.residual;
    args.w_gate_up = first.args.w;
    args.activation = second.activation;
    args.w_down = second.w;
    args.add_input = 1;
    args.out = view(out.data(), NG_FLOAT32, {kM, kK});
    run_with_scratch(args);
    EXPECT_EQ(out, expected) << kind.name;
    EXPECT_EQ(residual, sum) << kind.name;
    EXPECT_EQ(sum[0], first.x[0] + 1) << kind.name;
  }
}

TEST(Linear, RefusalsNameTheArgument) {
  const auto status = [](const Kind& kind, int32_t activations) {
    Layer layer(kind, NG_ACTIVATIONS_DEFAULT);
    layer.args.activations = activations;
    return ng_linear(&layer.args, nullptr);
  };
  EXPECT_TRUE(fails_with(status(kBlock, 0), "scratch has 0 bytes", NG_SCRATCH_TOO_SMALL));
  EXPECT_TRUE(fails_with(status(kBlock, -1), "activations is -1"));
  EXPECT_TRUE(fails_with(status(kBlock, 6), "activations is 6"));
  EXPECT_TRUE(fails_with(status(kFp4, 0), "x has dtype float32"));
  EXPECT_TRUE(fails_with(status(kBlock, NG_ACTIVATIONS_16BIT), "is 16-bit", NG_UNSUPPORTED));
  EXPECT_TRUE(fails_with(status(kRow, NG_ACTIVATIONS_FP8_GROUP), "per group", NG_UNSUPPORTED));
  EXPECT_TRUE(fails_with(status(kBf16, NG_ACTIVATIONS_NVFP4), "is NVFP4", NG_UNSUPPORTED));
}

}  // namespace
}  // namespace ng::testing
