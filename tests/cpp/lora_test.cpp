// The CPU's LoRA kernels through the C API, and the shared-memory layouts of the CUDA ones.
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "api_support.hpp"
#include "core/formats.hpp"
#include "cpu/levels.hpp"
#include "cuda/lora/layout.hpp"

namespace ng::testing {
namespace {

constexpr int kTokens = 70;
constexpr int kRank = 11;
constexpr int kK = 300;
constexpr int kN = 270;

// Small integers, whose sums are exact in any order.
std::vector<uint16_t> integers(int count) {
  std::vector<uint16_t> codes(count);
  for (int i = 0; i < count; ++i) codes[i] = float_to_bf16(static_cast<float>(i * 7 % 11 % 5 - 2));
  return codes;
}

// Two slices of two adapters. The indices overshoot in every way, which a sanitiser would notice.
std::vector<uint16_t> update(const std::string& kind) {
  const std::vector<int64_t> starts{-4, 66, 68, int64_t{1} << 40};
  const std::vector<int32_t> slots{1, 2, 0};
  const std::vector<int32_t> ranks{3, 99};
  const std::vector<int32_t> offsets{-1, 133, 9999};
  const std::vector<float> scalings{0.5F, 2};
  const auto x = integers(kTokens * kK);
  const auto a = integers(2 * 2 * kRank * kK);
  const auto b = integers(2 * kN * kRank);
  std::vector<uint16_t> shrunk(size_t{kTokens} * 2 * kRank, 0xFFFF);
  auto out = integers(kTokens * kN);

  ng_lora_shrink_args shrink{};
  shrink.x = view(x.data(), NG_BFLOAT16, {kTokens, kK});
  shrink.weights = view(a.data(), NG_BFLOAT16, {2, int64_t{2} * kRank, kK});
  shrink.out = view(shrunk.data(), NG_BFLOAT16, {kTokens, int64_t{2} * kRank});
  shrink.batch.starts = view(starts.data(), NG_INT64, {4});
  shrink.batch.slots = view(slots.data(), NG_INT32, {3});
  shrink.batch.ranks = view(ranks.data(), NG_INT32, {2});
  shrink.batch.segments = 3;
  shrink.slices = 2;
  narrowgemm::run(shrink, forcing(("cpu_lora_shrink_" + kind).c_str()));

  ng_lora_expand_args expand{};
  expand.x = shrink.out;
  expand.weights = view(b.data(), NG_BFLOAT16, {2, kN, kRank});
  expand.out = view(out.data(), NG_BFLOAT16, {kTokens, kN});
  expand.scalings = view(scalings.data(), NG_FLOAT32, {2});
  expand.offsets = view(offsets.data(), NG_INT32, {3});
  expand.batch = shrink.batch;
  expand.slices = 2;
  narrowgemm::run(expand, forcing(("cpu_lora_expand_" + kind).c_str()));
  return out;
}

TEST(Lora, EveryLevelGivesTheBitsOfTheReference) {
  const std::vector<uint16_t> expected = update("reference");
  ASSERT_NE(expected, integers(kTokens * kN));
  std::vector<Config> levels;
  cpu::add_levels(levels);
  for (const Config& config : levels) {
    EXPECT_EQ(update("threaded:level=" + std::to_string(config.values[0])), expected);
  }
}

using portable::lora::ExpandLayout;

TEST(LoraLayout, ALaneHoldsEightNeighbouringOutputs) {
  for (int column = 0; column < 32; ++column) {
    EXPECT_EQ(ExpandLayout::column_of(column % 8 / 2, column / 8 * 2 + column % 2), column);
  }
}

TEST(LoraLayout, TheRowsOfOneLdmatrixAreInDifferentBanks) {
  for (int rank = 1; rank <= 512; ++rank) {
    const ExpandLayout layout{16, 64, rank};
    for (int mma = 0; mma < 4; ++mma) {
      std::set<int> chunks;
      for (int n = 0; n < 8; ++n) {
        const int offset = layout.weight_row(ExpandLayout::column_of(mma, n));
        ASSERT_EQ(offset % 16, 0);
        chunks.insert(offset / 16 % 8);
      }
      ASSERT_EQ(chunks.size(), 8U) << "rank " << rank;
    }
  }
}

}  // namespace
}  // namespace ng::testing
