// The skinny kernel's layout, and where the planner uses it.
#include <set>

#include "api_support.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/skinny/layout.hpp"

namespace ng::testing {
namespace {

using namespace sm90::skinny;

std::string label_of(int64_t m, int64_t n, int64_t k, const ng_call& call = {}) {
  ng_gemm_args args{};
  args.x = view(nullptr, NG_BFLOAT16, {m, k});
  args.w = view(nullptr, NG_BFLOAT16, {n, k});
  args.out = view(nullptr, NG_BFLOAT16, {m, n});
  const ng_device_info card = narrowgemm::describe_model("h200");
  return narrowgemm::plan(args, call, &card).label;
}

TEST(Skinny, EightRowsOfAPieceMeetEveryBank) {
  for (int piece = 0; piece < kChunkBytes / kPieceBytes; ++piece) {
    std::set<int> banks;
    for (int row = 8; row < 16; ++row) {
      EXPECT_EQ(piece_offset(row, piece) / kChunkBytes, row);
      banks.insert(piece_offset(row, piece) % kChunkBytes);
    }
    EXPECT_EQ(banks.size(), 8U);
  }
}

TEST(Skinny, AWarpsSumsFitItsSlotAndMeetEveryBank) {
  for (const Design& design : kDesigns) {
    EXPECT_LE(design.sum_offset(design.tokens, 0), design.slot_bytes());
    std::set<int> banks;
    for (int lane = 0; lane < 32; ++lane) {
      banks.insert(design.sum_offset(lane % 4 * 2, lane / 4) / 4 % 32);
    }
    EXPECT_EQ(banks.size(), 32U);
  }
}

TEST(Skinny, TheNextLaunchFitsBesideEveryLayout) {
  const ng_device_info card = narrowgemm::describe_model("h100");
  for (const Design& design : kDesigns) {
    GemmProblem problem;
    problem.m = design.tokens;
    problem.k = kMaxExtent;
    for (int split = 1; split <= NG_MAX_CLUSTER; ++split) {
      const Layout layout = layout_of(problem, design, {design.rows, split});
      EXPECT_EQ(sm90::resident_blocks(layout.total, 2, card), 2);
      EXPECT_GE(4 * layout.owned_quads * split, design.tokens * design.rows);
    }
  }
}

// It measured 5 to 30% faster than the stream loop here, so this fails if their models drift apart.
TEST(Skinny, ItIsChosenForRoutersAndProjections) {
  for (const int64_t m : {1, 4, 8, 16}) {
    for (const auto& [n, k] : {std::pair{256, 7168}, {2112, 7168}, {128, 2048}, {3584, 3584}}) {
      EXPECT_TRUE(contains(label_of(m, n, k), "sm90_skinny")) << m << " x " << n << " x " << k;
    }
  }
}

TEST(Skinny, WhatItLacksGoesToTheLoops) {
  ng_call invariant{};
  invariant.batch_invariant = 1;
  EXPECT_TRUE(contains(label_of(4, 256, 7168, invariant), "sm90_stream"));
  EXPECT_TRUE(contains(label_of(33, 256, 7168), "sm90_stream"));
  EXPECT_EQ(ng_set_option(NG_OPTION_NUM_SMS, 7), NG_OK);
  EXPECT_TRUE(contains(label_of(4, 256, 7168), "sm90_stream"));
  EXPECT_EQ(ng_set_option(NG_OPTION_NUM_SMS, 0), NG_OK);
}

}  // namespace
}  // namespace ng::testing
