// ng_linear and ng_moe with adapters, on numbers so small that nothing is rounded.
#include "matmul_support.hpp"

namespace ng::testing {
namespace {

constexpr int kTokens = 5;
constexpr int kWidth = 4;  // Of every layer's input and output.
constexpr int kSlots = 2;
constexpr int kRank = 2;
constexpr int kExperts = 3;

using Halves = std::vector<uint16_t>;
using Row = std::array<float, kWidth>;

// -1, 0 or 1.
Halves signs(int count, unsigned seed) {
  std::mt19937 random(seed);
  Halves values(count);
  for (uint16_t& value : values) value = float_to_f16(static_cast<float>(random() % 3) - 1);
  return values;
}

// Weights and adapters for each expert, of which a linear layer is the first.
struct Stack {
  explicit Stack(unsigned seed)
      : w(signs(kExperts * kWidth * kWidth, seed)),
        a(signs(kSlots * kExperts * kRank * kWidth, seed + 1)),
        b(signs(kSlots * kExperts * kWidth * kRank, seed + 2)) {}

  Row multiply(const Row& x, int expert, int64_t slot) const {
    const int rank = slot >= 0 && slot < kSlots ? ranks.at(slot) : 0;
    const int64_t pair = rank == 0 ? 0 : slot * kExperts + expert;
    Row out{};
    for (int n = 0; n < kWidth; ++n) {
      for (int k = 0; k < kWidth; ++k) {
        float weight = f16_to_float(w[(expert * kWidth + n) * kWidth + k]);
        for (int j = 0; j < rank; ++j) {
          weight += scalings.at(slot) * f16_to_float(b[(pair * kWidth + n) * kRank + j]) *
                    f16_to_float(a[(pair * kRank + j) * kWidth + k]);
        }
        out.at(n) += weight * x.at(k);
      }
    }
    return out;
  }

  ng_expert_lora pool() const {
    return {view(a.data(), NG_FLOAT16, {kSlots, kExperts, kRank, kWidth}),
            view(b.data(), NG_FLOAT16, {kSlots, kExperts, kWidth, kRank}),
            view(scalings.data(), NG_FLOAT32, {kSlots}), view(ranks.data(), NG_INT32, {kSlots})};
  }

  Halves w;
  Halves a;
  Halves b;
  std::array<float, kSlots> scalings{2, -1};
  std::array<int32_t, kSlots> ranks{1, kRank};
};

class LoraLayers : public ::testing::Test {
 protected:
  Row token(int index) const {
    Row row;
    for (int k = 0; k < kWidth; ++k) row.at(k) = f16_to_float(x_[index * kWidth + k]);
    return row;
  }

  Halves x_ = signs(kTokens * kWidth, 1);
  Stack first_{2};
  std::array<int64_t, kTokens> slots_{1, 0, -1, kSlots, 1};
};

TEST_F(LoraLayers, ALinearLayerAddsEachSegmentsUpdate) {
  const std::array<int32_t, kTokens + 1> starts{0, 1, 2, 3, 4, 5};
  Halves out(x_.size());
  ng_linear_args args{};
  args.size = sizeof(args);
  args.x = view(x_.data(), NG_FLOAT16, {kTokens, kWidth});
  args.w.codes = view(first_.w.data(), NG_FLOAT16, {kWidth, kWidth});
  args.out = view(out.data(), NG_FLOAT16, {kTokens, kWidth});
  constexpr int kSlotStride = kExperts * kRank * kWidth;
  args.lora.a =
      view(first_.a.data(), NG_FLOAT16, {kSlots, kRank, kWidth}, {kSlotStride, kWidth, 1});
  args.lora.b = view(first_.b.data(), NG_FLOAT16, {kSlots, kWidth, kRank}, {kSlotStride, kRank, 1});
  args.lora.scalings = first_.pool().scalings;
  args.lora.batch.starts = view(starts.data(), NG_INT32, {kTokens + 1});
  args.lora.batch.slots = view(slots_.data(), NG_INT64, {kTokens});
  args.lora.batch.ranks = first_.pool().ranks;
  args.lora.batch.segments = kTokens;
  run_with_scratch(args);
  for (int i = 0; i < kTokens * kWidth; ++i) {
    const int row = i / kWidth;
    EXPECT_EQ(f16_to_float(out[i]), first_.multiply(token(row), 0, slots_.at(row)).at(i % kWidth));
  }
}

TEST_F(LoraLayers, ExpertsAddTheUpdatesOfBothGemms) {
  const Stack second(5);
  const std::array<int32_t, size_t{2} * kTokens> ids{0, 2, 1, 1, 2, 0, 0, kExperts, -1, 2};
  const float one = 1;
  std::vector<float> out(x_.size());
  ng_moe_args args{};
  args.size = sizeof(args);
  args.x = view(x_.data(), NG_FLOAT16, {kTokens, kWidth});
  args.expert_ids = view(ids.data(), NG_INT32, {kTokens, 2});
  args.expert_weights = view(&one, NG_FLOAT32, {kTokens, 2}, {0, 0});
  args.w_gate_up.codes = view(first_.w.data(), NG_FLOAT16, {kExperts, kWidth, kWidth});
  args.w_down.codes = view(second.w.data(), NG_FLOAT16, {kExperts, kWidth, kWidth});
  args.out = view(out.data(), NG_FLOAT32, {kTokens, kWidth});
  args.activation.function = NG_FUNCTION_RELU2;
  args.adapters = view(slots_.data(), NG_INT64, {kTokens});
  args.gate_up_lora = first_.pool();
  args.down_lora = second.pool();
  run_with_scratch(args);

  std::vector<float> expected(out.size());
  for (int choice = 0; choice < std::ssize(ids); ++choice) {
    const int row = choice / 2;
    const int expert = ids.at(choice);
    if (expert < 0 || expert >= kExperts) continue;
    Row middle = first_.multiply(token(row), expert, slots_.at(row));
    for (float& value : middle) value *= std::max(value, 0.0F);
    const Row term = second.multiply(middle, expert, slots_.at(row));
    for (int n = 0; n < kWidth; ++n) expected[row * kWidth + n] += term.at(n);
  }
  EXPECT_EQ(out, expected);

  args.down_lora.a.strides[0] += 8;
  EXPECT_TRUE(fails_with(ng_moe(&args, nullptr), "down_lora.a has a stride of 32 between slots"));
  args.adapters = {};
  EXPECT_TRUE(fails_with(ng_moe(&args, nullptr), "adapters is absent"));
}

}  // namespace
}  // namespace ng::testing
