// ng_moe, with weights of every format, and ng_route.
#include <algorithm>

#include "matmul_support.hpp"

namespace ng::testing {
namespace {

constexpr int kTokens = 9;
constexpr int kTopK = 2;
constexpr int kExperts = 3;
constexpr int kFirstExpert = 1;
constexpr int kHidden = 160;
constexpr int kInner = 144;

using Row = std::vector<float>;

float rounded(float value, ng_dtype dtype) {
  if (dtype == NG_FLOAT32) return value;
  return dtype == NG_FLOAT16 ? f16_to_float(float_to_f16(value))
                             : bf16_to_float(float_to_bf16(value));
}

struct Layer {
  Layer(const Kind& kind, ng_dtype x_type)
      : kind(kind),
        x_type(x_type),
        gate_up(kind, kExperts, 2 * kInner, kHidden, 1),
        down(kind, kExperts, kHidden, kInner, 2) {
    std::mt19937 random(3);
    for (int i = 0; i < kTokens * kHidden; ++i) {
      // The second block of a row is the smaller, so that scales by row and by block differ.
      const float size = i % kHidden < 128 ? 0x1p-14F : 0x1.3p-17F;
      x.push_back(rounded(size * (static_cast<float>(random() % 2001) - 1000), x_type));
      store_float({stored_x.data(), x_type, 0, 0, 1}, 0, 0, i, x.back());
    }
    for (int slot = 0; slot < kTokens * kTopK; ++slot) {
      // Some are of no local expert, and the first token has none.
      ids.push_back(slot < kTopK ? 0 : static_cast<int32_t>(random() % (kExperts + 2)));
      weights.push_back(0.25F + 0.125F * static_cast<float>(slot % 5));
    }
    args.size = sizeof(args);
    args.x = view(stored_x.data(), x_type, {kTokens, kHidden});
    args.expert_ids = view(ids.data(), NG_INT32, {kTokens, kTopK});
    args.expert_weights = view(weights.data(), NG_FLOAT32, {kTokens, kTopK});
    args.w_gate_up = gate_up.operand();
    args.w_down = down.operand();
    args.out = view(out.data(), NG_FLOAT32, {kTokens, kHidden});
    args.first_expert = kFirstExpert;
  }

  ng_dtype narrow_type() const {
    if (kind.format == NG_FORMAT_16BIT) return kind.dtype;
    return kind.format == NG_FORMAT_NVFP4 && x_type == NG_FLOAT16 ? NG_FLOAT16 : NG_BFLOAT16;
  }

  // What a GEMM sees of its input.
  Row as_input(Row row) const {
    if (kind.dtype != NG_FLOAT8_E4M3) {
      for (float& value : row) value = rounded(value, narrow_type());
      return row;
    }
    const size_t span = kind.format == NG_FORMAT_FP8_ROW ? row.size() : 128;
    for (size_t start = 0; start < row.size(); start += span) {
      const size_t end = std::min(start + span, row.size());
      float amax = 0;
      for (size_t i = start; i < end; ++i) amax = std::max(amax, std::abs(row[i]));
      const float scale = amax / 448;
      for (size_t i = start; i < end; ++i)
        row[i] = e4m3_to_float(float_to_e4m3(row[i] / scale)) * scale;
    }
    return row;
  }

  Row multiply(const Row& given, const Stored& w, int expert, int n) const {
    const Row input = as_input(given);
    Row result;
    for (int col = 0; col < n; ++col) {
      double sum = 0;
      for (int k = 0; k < std::ssize(input); ++k) sum += input[k] * w.at(expert, col, k);
      result.push_back(rounded(static_cast<float>(sum), narrow_type()));
    }
    return result;
  }

  Row expected() const {
    Row result(out.size());
    for (int slot = 0; slot < kTokens * kTopK; ++slot) {
      const int expert = ids[slot] - kFirstExpert;
      if (expert < 0 || expert >= kExperts) continue;
      const int first = slot / kTopK * kHidden;
      const Row both = multiply(Row(x.begin() + first, x.begin() + first + kHidden), gate_up,
                                expert, 2 * kInner);
      Row inner;
      for (int i = 0; i < kInner; ++i)
        inner.push_back(
            rounded(both[i] / (1 + std::exp(-both[i])) * both[kInner + i], narrow_type()));
      const Row term = multiply(inner, down, expert, kHidden);
      for (int i = 0; i < kHidden; ++i) result[first + i] += weights[slot] * term[i];
    }
    return result;
  }

  Kind kind;
  ng_dtype x_type;
  Stored gate_up;
  Stored down;
  Row x;
  Row stored_x = Row(size_t{kTokens} * kHidden);
  std::vector<int32_t> ids;
  Row weights;
  Row out = Row(size_t{kTokens} * kHidden, -7);
  ng_moe_args args{};
};

// Sums in another order move a few roundings. A wrong 16-bit type moves them all, by 1e-3 or more.
TEST(Moe, EveryFormatFollowsTheDocumentedRoundings) {
  for (const Kind& kind : {kBf16, kF16, kRow, kGroup, kBlock, kFp4, kFp4Small, kFp4Linear}) {
    for (const ng_dtype x_type : {NG_BFLOAT16, NG_FLOAT16, NG_FLOAT32}) {
      Layer layer(kind, x_type);
      const Row expected = layer.expected();
      for (const char* kernel : {"cpu_reference", "cpu_threaded"}) {
        std::ranges::fill(layer.out, -7);
        run_with_scratch(layer.args, kernel);
        double error = 0;
        double size = 0;
        for (size_t i = 0; i < expected.size(); ++i) {
          error += std::abs(layer.out[i] - expected[i]);
          size += std::abs(expected[i]);
        }
        EXPECT_LT(error, 2e-4 * size) << kind.name << ", dtype " << x_type << ", " << kernel;
        EXPECT_EQ(std::count(layer.out.begin(), layer.out.begin() + kHidden, 0.0F), kHidden);
      }
    }
  }
}

TEST(Moe, GivesTheBitsOfItsShortForm) {
  Layer layer(kBlock, NG_BFLOAT16);
  const ng_moe_args& whole = layer.args;
  run_with_scratch(whole);
  const Row expected = layer.out;
  std::ranges::fill(layer.out, -7);
  run_with_scratch(ng_fp8_experts_args{
      0, whole.x, whole.expert_ids, whole.expert_weights, whole.w_gate_up.codes,
      whole.w_gate_up.scale, whole.w_down.codes, whole.w_down.scale, whole.out, kFirstExpert, 0});
  EXPECT_EQ(layer.out, expected);
}

TEST(Moe, AStructThatEndsBeforeTheMapIsNotReadPastItsSize) {
  Layer layer(kBlock, NG_BFLOAT16);
  run_with_scratch(layer.args);
  const Row expected = layer.out;
  std::ranges::fill(layer.out, -7);
  std::vector<uint8_t> scratch(narrowgemm::plan(layer.args).scratch_bytes);
  ng_call call = forcing(nullptr);
  call.scratch = scratch.data();
  call.scratch_bytes = scratch.size();
  call.cpu_threads = 1;
  const float zero = 0;
  layer.args.scale = &zero;
  layer.args.size = offsetof(ng_moe_args, expert_map);
  ASSERT_EQ(ng_moe(&layer.args, &call), NG_OK) << ng_last_error();
  EXPECT_EQ(layer.out, expected);
}

TEST(Moe, RefusalsNameTheArgument) {
  const Layer layer(kFp4, NG_BFLOAT16);
  const auto spoiled = [&](auto spoil) {
    ng_moe_args args = layer.args;
    spoil(args);
    return ng_moe(&args, nullptr);
  };
  const Stored plain(kBf16, kExperts, kHidden, kInner, 2);
  const Stored halves(kF16, kExperts, 2 * kInner, kHidden, 1);
  const auto mix_dtypes = [&](auto& a) {
    a.w_gate_up = halves.operand();
    a.w_down = plain.operand();
  };
  EXPECT_TRUE(
      fails_with(spoiled(mix_dtypes), "w_gate_up is FP16 and w_down is BF16", NG_UNSUPPORTED));
  EXPECT_TRUE(fails_with(spoiled([](auto& a) { a.w_down.codes.shape[2] = 68; }),
                         "w_down.codes has K = 136 elements"));
  EXPECT_TRUE(fails_with(spoiled([](auto& a) { a.w_gate_up.codes.shape[1] = kInner; }),
                         "w_gate_up.codes has shape [3, 144, 80]; it should be [3, 288, 80]"));
  EXPECT_TRUE(fails_with(spoiled([](auto& a) { a.w_gate_up.global_scale.shape[0] = 2; }),
                         "w_gate_up.global_scale has shape [2]"));
  EXPECT_TRUE(fails_with(spoiled([](auto& a) { a.w_down.scale = {}; }), "w_down.scale is absent"));
  EXPECT_TRUE(fails_with(spoiled([](auto& /*a*/) {}), "scratch has 0 bytes", NG_SCRATCH_TOO_SMALL));
}

TEST(Moe, EveryFormatIsPlannedForEveryGpu) {
  for (const Kind& kind : {kBf16, kF16, kRow, kGroup, kBlock, kFp4}) {
    Layer layer(kind, NG_FLOAT16);
    for (const char* model : {"a100", "l40s", "h100"}) {
      const ng_device_info device = narrowgemm::describe_model(model);
      const ng_plan plan = narrowgemm::plan(layer.args, {}, &device);
      EXPECT_STRNE(plan.label, "portable_mma") << kind.name << " on " << model;
      // At least the first GEMM's input and result. The layer loop keeps only the activations.
      const size_t input_bytes = kind.dtype == NG_FLOAT8_E4M3 ? 1 : 2;
      const size_t slot_bytes = std::string_view(plan.label).starts_with("sm90_layer")
                                    ? kInner
                                    : kHidden * input_bytes + size_t{4} * kInner;
      EXPECT_GT(plan.scratch_bytes, slot_bytes * kTokens * kTopK);
    }
  }
}

TEST(Route, ZeroMembersGiveAPlainSoftmaxWithNoScratch) {
  Row logits{std::log(2.0F), 0, std::log(4.0F), 0};
  std::vector<int32_t> ids(3);
  Row weights(3);
  ng_route_args args{};
  args.size = sizeof(args);
  args.x = view(logits.data(), NG_FLOAT32, {1, 4});
  args.expert_ids = view(ids.data(), NG_INT32, {1, 3});
  args.expert_weights = view(weights.data(), NG_FLOAT32, {1, 3});
  ASSERT_EQ(ng_route(&args, nullptr), NG_OK) << ng_last_error();
  EXPECT_EQ(ids, (std::vector<int32_t>{2, 0, 1}));
  for (int i = 0; i < 3; ++i) EXPECT_FLOAT_EQ(weights[i], 0.5F / static_cast<float>(1 << i));
}

}  // namespace
}  // namespace ng::testing
