// What the library's own kernels are chosen for, on cards that need not be present.
#include <array>
#include <random>

#include "api_support.hpp"

namespace ng::testing {
namespace {

using Args = ng_fp8_block_gemm_args;

std::string label_on(const char* model, const Args& args, const ng_call& call = {}) {
  const ng_device_info card = narrowgemm::describe_model(model);
  return narrowgemm::plan(args, call, &card).label;
}

class OrdinaryCalls {
 public:
  Args next() {
    const int64_t m = extent();
    const int64_t n = extent();
    const int64_t k = 16 * (1 + below(below(2) == 0 ? 20 : 2000));
    Args args = gemm_args(m, n, k);
    args.x.strides[0] += 16 * below(3);
    args.w.strides[0] += 16 * below(3);
    args.n_offset = below(4) == 0 ? 64 : 0;
    args.k_offset = below(4) == 0 ? 64 : 0;
    args.x_scale = scales(m, ceil_div(k, 128));
    args.w_scale = scales(below(3) == 0 ? n : ceil_div(n + args.n_offset, 128),
                          ceil_div(k + args.k_offset, 128));
    args.out = view(nullptr, float_type(), {m, n}, {n + below(3), 1});
    if (below(4) == 0) args.bias = view(nullptr, float_type(), {n});
    if (below(4) == 0) args.addend = view(nullptr, float_type(), {m, n});
    return args;
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  int64_t extent() { return 1 + below(int64_t{1} << below(19)); }
  ng_dtype float_type() { return std::array{NG_BFLOAT16, NG_FLOAT16, NG_FLOAT32}[below(3)]; }

  ng_tensor scales(int64_t rows, int64_t blocks) {
    const bool packed = below(4) == 0;
    const ng_dtype dtype = packed ? NG_INT32 : NG_FLOAT32;
    const int64_t cols = packed ? ceil_div(blocks, 4) : blocks;
    if (below(2) == 0) return view(nullptr, dtype, {rows, cols});
    return view(nullptr, dtype, {rows, cols}, {1, round_up(rows, below(2) == 0 ? 1 : 4)});
  }

  std::mt19937_64 random_{2};
};

// An FP32 copy of packed scales, with room to pad it. Other scales are read in place.
size_t copy_bytes(const ng_tensor& scales) {
  if (scales.dtype != NG_INT32) return 0;
  return round_up(scales.shape[0], 4) * scales.shape[1] * 4 * sizeof(float) + 256;
}

TEST(Cards, OrdinaryCallsRunOnTheHopperKernels) {
  const ng_device_info card = narrowgemm::describe_model("h100");
  OrdinaryCalls calls;
  for (int trial = 0; trial < 4000; ++trial) {
    const Args args = calls.next();
    ng_call call{};
    call.batch_invariant = trial % 4 == 0 ? 1 : 0;
    const ng_plan plan = narrowgemm::plan(args, call, &card);
    SCOPED_TRACE(::testing::Message() << "M = " << args.x.shape[0] << ", N = " << args.w.shape[0]
                                      << ", K = " << args.x.shape[1] << ": " << plan.label);
    ASSERT_TRUE(std::string(plan.label).starts_with("sm90_"));
    ASSERT_LE(plan.scratch_bytes, copy_bytes(args.x_scale) + copy_bytes(args.w_scale));
    call.kernel = plan.label;
    ASSERT_EQ(label_on("h100", args, call), plan.label);
  }
}

TEST(Cards, AnySmLimitKeepsTheHopperKernels) {
  OrdinaryCalls calls;
  for (int sms = 140; sms >= 0; --sms) {
    EXPECT_EQ(ng_set_option(NG_OPTION_NUM_SMS, sms), NG_OK);
    EXPECT_TRUE(contains(label_on("h100", calls.next()), "sm90_")) << sms << " SMs";
  }
}

TEST(Cards, OneRowIsAlignedWhateverItsStride) {
  Args args = gemm_args(1, 1, 256);
  args.x.strides[0] = args.w.strides[0] = 257;
  EXPECT_TRUE(contains(label_on("h100", args), "sm90_"));
}

TEST(Cards, OtherLayoutsFallBackWithAReason) {
  alignas(16) static char buffer[32];
  const ng_device_info card = narrowgemm::describe_model("h100");
  for (const auto spoil :
       {+[](Args& a) { a = gemm_args(8, 64, 200); }, +[](Args& a) { a.w.strides[0] += 8; },
        +[](Args& a) { a.x.data = buffer + 8; },
        +[](Args& a) {
          a.w = view(nullptr, NG_FLOAT8_E4M3, {64, 256}, {1, 64});
        }}) {
    Args args = gemm_args(8, 64, 256);
    spoil(args);
    std::string reasons;
    ng_plan plan{};
    plan.size = sizeof(plan);
    plan.device = &card;
    plan.context = &reasons;
    plan.visit = [](void* text, const char* label, double, const char* refusal) {
      if (refusal != nullptr && contains(label, "sm90_"))
        *static_cast<std::string*>(text) += refusal;
    };
    ASSERT_EQ(ng_fp8_block_gemm_plan(&args, nullptr, &plan), NG_OK) << ng_last_error();
    EXPECT_STREQ(plan.label, "portable_mma");
    EXPECT_EQ(plan.device, &card);
    EXPECT_TRUE(contains(reasons, "layout: "));
  }
  EXPECT_EQ(label_on("h100", gemm_args(8, 64, 0)), "portable_mma");
}

TEST(Cards, EachModelGetsTheKernelsOfItsGeneration) {
  const Args args = gemm_args(16, 4096, 7168);
  for (const char* model : {"h100", "h200", "h20"}) {
    EXPECT_TRUE(contains(label_on(model, args), "sm90_")) << model;
  }
  for (const char* model : {"a100", "l40s", "rtx4090", "rtx5090", "b200"}) {
    EXPECT_TRUE(label_on(model, args).starts_with("portable_sm")) << model;
  }
}

TEST(Cards, ANonsensicalDescriptionIsRefused) {
  const Args args = gemm_args(16, 64, 128);
  ng_device_info card = narrowgemm::describe_model("h100");
  card.sm_count = 0;
  ng_plan plan{};
  plan.size = sizeof(plan);
  plan.device = &card;
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm_plan(&args, nullptr, &plan), "sm_count is 0"));
}

}  // namespace
}  // namespace ng::testing
