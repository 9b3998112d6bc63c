// What an ng_call says of options and of its workspace.
#include <cstddef>
#include <vector>

#include "api_support.hpp"
#include "core/settings.hpp"

namespace ng::testing {
namespace {

class CallOptions : public ::testing::Test {
 protected:
  Options options() const {
    Options found;
    EXPECT_TRUE(options_of(call, found).ok());
    return found;
  }

  void TearDown() override {
    ng_set_option(NG_OPTION_NUM_SMS, 0);
    ng_set_option(NG_OPTION_DEPENDENT_LAUNCH, NG_AUTO);
    ng_set_option(NG_OPTION_CONSTANT_WEIGHTS, 0);
  }

  ng_call call = forcing(nullptr);
};

TEST_F(CallOptions, ByDefaultOnlyOurOwnKernelsOverlap) {
  EXPECT_TRUE(options().dependent_launch);
  EXPECT_FALSE(options().any_neighbour);
}

TEST_F(CallOptions, ZeroInheritsAndAllElseReplaces) {
  ng_set_option(NG_OPTION_NUM_SMS, 5);
  ng_set_option(NG_OPTION_DEPENDENT_LAUNCH, 1);
  ng_set_option(NG_OPTION_CONSTANT_WEIGHTS, 1);
  EXPECT_EQ(options().num_sms, 5);
  EXPECT_TRUE(options().dependent_launch && options().any_neighbour && options().constant_weights);

  call.num_sms = 9;
  call.dependent_launch = call.constant_weights = NG_OFF;
  EXPECT_EQ(options().num_sms, 9);
  EXPECT_FALSE(options().dependent_launch || options().constant_weights);
}

TEST_F(CallOptions, ABadOneIsNamedAndAnOlderStructHasNone) {
  const OnesGemm gemm(3, 5, 256);
  call.num_sms = -1;
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, &call), "num_sms is -1"));
  call.constant_weights = NG_AUTO;
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, &call), "constant_weights is 2"));
  call.dependent_launch = 3;
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, &call), "dependent_launch is 3"));
  EXPECT_TRUE(gemm.out_is(OnesGemm::kUnwritten));

  call.size = offsetof(ng_call, dependent_launch);
  EXPECT_EQ(ng_fp8_block_gemm(&gemm.args, &call), NG_OK);
  EXPECT_TRUE(gemm.out_is(96));
}

// One token for one expert, whose weights are zeros.
class Allocator : public ::testing::Test {
 protected:
  Allocator() {
    args.size = sizeof(args);
    args.x = view(zeros.data(), NG_FLOAT32, {1, 128});
    args.expert_ids = view(zeros.data(), NG_INT32, {1, 1});
    args.expert_weights = view(zeros.data(), NG_FLOAT32, {1, 1});
    args.w_gate_up = view(zeros.data(), NG_FLOAT8_E4M3, {1, 256, 128});
    args.w_gate_up_scale = view(zeros.data(), NG_FLOAT32, {1, 2, 1});
    args.w_down = view(zeros.data(), NG_FLOAT8_E4M3, {1, 128, 128});
    args.w_down_scale = view(zeros.data(), NG_FLOAT32, {1, 1, 1});
    args.out = view(out.data(), NG_FLOAT32, {1, 128});
    call.allocate_context = &given;
    call.allocate = [](void* context, size_t bytes) -> void* {
      return static_cast<decltype(given)*>(context)->emplace_back(bytes).data();
    };
  }

  std::vector<float> zeros = std::vector<float>(256 * 128 / 4);
  std::vector<float> out = std::vector<float>(128, 1);
  std::vector<std::vector<char>> given;
  ng_fp8_experts_args args{};
  ng_call call = forcing(nullptr);
};

TEST_F(Allocator, IsAskedOnceAndOnlyWhenTheScratchIsTooSmall) {
  const size_t bytes = narrowgemm::plan(args, call).scratch_bytes;
  EXPECT_TRUE(given.empty());
  ASSERT_EQ(ng_fp8_experts(&args, &call), NG_OK);
  ASSERT_EQ(given.size(), 1U);
  EXPECT_EQ(given[0].size(), bytes);
  EXPECT_EQ(out, std::vector<float>(128, 0));

  call.scratch = given[0].data();
  call.scratch_bytes = bytes;
  EXPECT_EQ(ng_fp8_experts(&args, &call), NG_OK);
  EXPECT_EQ(given.size(), 1U);
}

TEST_F(Allocator, WithoutMemoryNothingIsWritten) {
  call.allocate = [](void*, size_t) -> void* { return nullptr; };
  EXPECT_TRUE(fails_with(ng_fp8_experts(&args, &call), "workspace", NG_OUT_OF_MEMORY));
  call.allocate = nullptr;
  EXPECT_TRUE(fails_with(ng_fp8_experts(&args, &call), "scratch has 0", NG_SCRATCH_TOO_SMALL));
  EXPECT_EQ(out, std::vector<float>(128, 1));
}

}  // namespace
}  // namespace ng::testing
