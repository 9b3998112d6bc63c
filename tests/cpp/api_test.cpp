// The C API's conventions: sized structs, errors, descriptions, settings, the log and threads.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <thread>

#include "api/boundary.hpp"
#include "api_support.hpp"
#include "core/build.hpp"

extern "C" ng_status product_from_c(float x_scale, float w_scale, float* product);

namespace ng::testing {
namespace {

std::vector<std::string> messages;

class Api : public ::testing::Test {
 protected:
  static void listen(ng_log_level level) {
    ng_set_log_handler([](int32_t, const char* text) { messages.emplace_back(text); }, level);
  }

  void TearDown() override {
    messages.clear();
    ng_set_log_handler(nullptr, NG_LOG_WARNING);
    ng_set_forced_kernels("");
    ng_set_option(NG_OPTION_NUM_SMS, 0);
  }

  OnesGemm gemm{3, 5, 256};
};

TEST_F(Api, WorksFromC) {
  float product = 0;
  EXPECT_EQ(product_from_c(0.75F, 0.625F, &product), NG_OK);
  EXPECT_EQ(product, 60);
}

TEST_F(Api, NullPointersAreErrors) {
  ng_device_info info = narrowgemm::describe_device(NG_CPU);
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(nullptr, nullptr), "args is null"));
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm_plan(&gemm.args, nullptr, nullptr), "plan is null"));
  EXPECT_TRUE(fails_with(ng_describe_device(NG_CPU, nullptr), "info is null"));
  EXPECT_TRUE(fails_with(ng_describe_model(nullptr, &info), "model is null"));
  EXPECT_TRUE(fails_with(ng_describe_kernel(0, nullptr), "info is null"));
  EXPECT_TRUE(fails_with(ng_get_option(NG_OPTION_NUM_SMS, nullptr), "value is null"));
  EXPECT_TRUE(fails_with(ng_set_forced_kernels(nullptr), "kernels is null"));
}

TEST_F(Api, AShorterStructIsExtendedWithZeros) {
  const float alpha = 2;
  gemm.args.alpha = &alpha;
  gemm.args.size = offsetof(ng_fp8_block_gemm_args, alpha);
  EXPECT_EQ(ng_fp8_block_gemm(&gemm.args, nullptr), NG_OK);
  EXPECT_TRUE(gemm.out_is(96));
  gemm.args.size = 0;
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, nullptr), "args.size is 0"));
}

TEST_F(Api, ALongerStructNeedsAZeroTail) {
  struct {
    ng_fp8_block_gemm_args known;
    int64_t future;
  } longer{gemm.args, 1};
  longer.known.size = sizeof(longer);
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&longer.known, nullptr), "beyond", NG_UNSUPPORTED));
  EXPECT_TRUE(gemm.out_is(OnesGemm::kUnwritten));
  longer.future = 0;
  EXPECT_EQ(ng_fp8_block_gemm(&longer.known, nullptr), NG_OK);
  EXPECT_TRUE(gemm.out_is(96));
}

TEST_F(Api, AResultStaysWithinItsSize) {
  ng_device_info info{};
  info.size = offsetof(ng_device_info, shared_bytes_per_block);
  info.shared_bytes_per_block = -1;
  EXPECT_EQ(ng_describe_model("h100", &info), NG_OK);
  EXPECT_EQ(info.size, offsetof(ng_device_info, shared_bytes_per_block));
  EXPECT_EQ(info.sm_count, 132);
  EXPECT_EQ(info.shared_bytes_per_block, -1);
}

TEST_F(Api, ExceptionsBecomeStatuses) {
  EXPECT_TRUE(fails_with(api::guarded([]() -> Status { throw std::length_error("too long"); }),
                         "too long", NG_RUNTIME_ERROR));
  EXPECT_TRUE(fails_with(api::guarded([]() -> Status { throw 1; }), "unknown", NG_RUNTIME_ERROR));
}

TEST_F(Api, TheWrapperThrows) {
  try {
    narrowgemm::describe_model("h1000");
    FAIL();
  } catch (const narrowgemm::Error& error) {
    EXPECT_EQ(error.status(), NG_INVALID_ARGUMENT);
    EXPECT_TRUE(contains(error.what(), "model is \"h1000\"; it should be one of h100, h200"));
  }
  EXPECT_THROW(view(nullptr, NG_FLOAT32, {1, 1, 1, 1, 1}), narrowgemm::Error);
}

TEST_F(Api, AMissingDeviceIsAnError) {
  ng_device_info info = narrowgemm::describe_device(NG_CPU);
  EXPECT_EQ(info.capability, 0);
  EXPECT_NE(ng_describe_device(200, &info), NG_OK);
  EXPECT_TRUE(fails_with(ng_describe_device(-2, &info), "device is -2"));
}

TEST_F(Api, ARealGpuIsDescribed) {
  ng_device_info info = narrowgemm::describe_device(NG_CPU);
  if (ng_describe_device(0, &info) != NG_OK) {
    // Only the absence of a GPU is a reason to skip, and not a failed query of one.
    const std::string error = ng_last_error();
    ASSERT_TRUE(contains(error, "cuda:0")) << error;
    GTEST_SKIP() << error;
  }
  EXPECT_GT(info.shared_bytes_per_sm, info.shared_bytes_per_block);
  EXPECT_GT(info.memory_gb_per_s, 10);
  EXPECT_EQ(info.clusters[0], info.sm_count);
  if (serving_architecture(ng_cuda_architectures(), info.capability) < 90) return;
  for (int blocks = 2; blocks <= NG_MAX_CLUSTER; ++blocks) {
    EXPECT_GT(info.clusters[blocks - 1], 0);
    EXPECT_LE(info.clusters[blocks - 1] * blocks, info.sm_count);
  }
}

TEST_F(Api, AGpuRunsTheLatestCodeThatServesIt) {
  EXPECT_EQ(serving_architecture("80 90a", 90), 90);
  EXPECT_EQ(serving_architecture("80 90a", 89), 80);
  EXPECT_EQ(serving_architecture("80 90a", 120), 80);
  EXPECT_EQ(serving_architecture("80 90a", 75), 0);
  EXPECT_EQ(serving_architecture("90a", 100), 0);
  EXPECT_EQ(serving_architecture("", 90), 0);
}

TEST_F(Api, KernelsHaveDistinctNames) {
  std::set<std::string> names;
  ng_kernel_info info{};
  info.size = sizeof(info);
  for (int index = 0; index < ng_kernel_count(); ++index) {
    ASSERT_EQ(ng_describe_kernel(index, &info), NG_OK);
    EXPECT_TRUE(names.insert(info.name).second) << info.name;
    EXPECT_TRUE(info.built != 0 || info.min_capability > 0) << info.name;
  }
  EXPECT_EQ(names.count("cpu_reference"), 1U);
  EXPECT_TRUE(fails_with(ng_describe_kernel(ng_kernel_count(), &info), "index is"));
  EXPECT_TRUE(fails_with(ng_describe_kernel(-1, &info), "index is -1"));
}

TEST_F(Api, OptionsKeepTheirValueAfterABadOne) {
  int64_t value = 0;
  EXPECT_EQ(ng_set_option(NG_OPTION_NUM_SMS, 131), NG_OK);
  EXPECT_TRUE(fails_with(ng_set_option(NG_OPTION_NUM_SMS, -1), "num_sms is -1"));
  EXPECT_TRUE(fails_with(ng_set_option(NG_OPTION_DEPENDENT_LAUNCH, 3), "dependent_launch is 3"));
  EXPECT_TRUE(fails_with(ng_set_option(99, 0), "option is 99"));
  EXPECT_EQ(ng_get_option(NG_OPTION_NUM_SMS, &value), NG_OK);
  EXPECT_EQ(value, 131);
}

std::string kernel_of(const ng_plan& plan) { return {plan.label, std::strcspn(plan.label, ":")}; }

TEST_F(Api, TheArgumentForcesBeforeTheSetting) {
  EXPECT_EQ(kernel_of(narrowgemm::plan(gemm.args)), "cpu_threaded");
  EXPECT_EQ(ng_set_forced_kernels("portable_mma cpu_reference"), NG_OK);
  EXPECT_STREQ(narrowgemm::plan(gemm.args).label, "cpu_reference");
  EXPECT_EQ(kernel_of(narrowgemm::plan(gemm.args, forcing("cpu_threaded"))), "cpu_threaded");
  EXPECT_EQ(ng_set_forced_kernels("portable_mma"), NG_OK);
  EXPECT_EQ(kernel_of(narrowgemm::plan(gemm.args)), "cpu_threaded");
}

TEST_F(Api, BadForcingIsAnError) {
  EXPECT_TRUE(fails_with(ng_set_forced_kernels("cpu_refrence"), "such as cpu_reference"));
  EXPECT_TRUE(fails_with(ng_set_forced_kernels("cpu_reference cpu_threaded"), "names both"));
  EXPECT_STREQ(ng_get_forced_kernels(), "");
  const ng_call gpu = forcing("portable_mma");
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&gemm.args, &gpu), "needs a CUDA", NG_UNSUPPORTED));
  const ng_call unknown = forcing("nothing");
  const auto empty = gemm_args(0, 0, 0);
  EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&empty, &unknown), "unknown kernel"));
}

// Runs in a new process, since the environment is read once.
[[noreturn]] void print_plan_under(const char* variable, const char* value) {
  setenv(variable, value, 1);
  try {
    int64_t invariant = 0;
    const ng_plan plan = narrowgemm::plan(gemm_args(1, 1, 1));
    ng_get_option(NG_OPTION_BATCH_INVARIANT, &invariant);
    std::fprintf(stderr, "%s, invariant %d", plan.label, static_cast<int>(invariant));
  } catch (const narrowgemm::Error& error) {
    std::fputs(error.what(), stderr);
  }
  std::_Exit(0);
}

TEST(ApiDeathTest, TheEnvironmentIsObeyedOrRefused) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const ::testing::ExitedWithCode done(0);
  EXPECT_EXIT(print_plan_under("NARROWGEMM_KERNEL", "cpu_reference"), done,
              "cpu_reference, invariant 0");
  EXPECT_EXIT(print_plan_under("NARROWGEMM_KERNEL", "fast"), done, "NARROWGEMM_KERNEL is \"fast\"");
  EXPECT_EXIT(print_plan_under("NARROWGEMM_BATCH_INVARIANT", "1"), done, "invariant 1");
  EXPECT_EXIT(print_plan_under("NARROWGEMM_BATCH_INVARIANT", "maybe"), done,
              "NARROWGEMM_BATCH_INVARIANT is \"maybe\"; it should be 0 or 1");
}

TEST_F(Api, OnlyANewProblemIsLogged) {
  listen(NG_LOG_WARNING);
  narrowgemm::run(gemm.args);
  EXPECT_TRUE(messages.empty());
  listen(NG_LOG_DEBUG);
  narrowgemm::run(gemm.args);
  narrowgemm::run(gemm.args);
  ASSERT_EQ(messages.size(), 1U);
  EXPECT_TRUE(
      messages[0].starts_with("fp8_block_gemm with M = 3, N = 5, K = 256 runs cpu_threaded:"))
      << messages[0];
}

TEST_F(Api, AllThatPlanningReadsMakesAProblemNew) {
  alignas(64) static char buffer[4096];
  ng_fp8_block_gemm_args args = gemm_args(3, 5, 192);
  ng_call call{};
  const float alpha = 2;
  const std::vector<std::function<void()>> changes{
      [] {},
      [&] { args.x.data = buffer + 1; },
      [&] { args.x.data = buffer + 16; },
      [&] { args.w.strides[0] += 1; },
      [&] { args.x_scale.strides[1] = 4; },
      [&] { args.w_scale.shape[0] = 5; },
      [&] { args.out.dtype = NG_FLOAT16; },
      [&] { args.bias = view(nullptr, NG_FLOAT32, {5}); },
      [&] { args.addend = args.out; },
      [&] { args.alpha = &alpha; },
      [&] { args.n_offset = 64; },
      [&] { args.k_offset = 64; },
      [&] { call.batch_invariant = 1; },
      [&] { call.kernel = "cpu_reference"; },
      [] { ng_set_option(NG_OPTION_NUM_SMS, 7); },
  };
  listen(NG_LOG_DEBUG);
  for (size_t step = 0; step < changes.size(); ++step) {
    changes[step]();
    narrowgemm::plan(args, call);
    narrowgemm::plan(args, call);
    ASSERT_EQ(messages.size(), step + 1);
  }
}

TEST_F(Api, ThreadsKeepTheirOwnPlansAndErrors) {
  std::vector<std::jthread> threads;
  for (int id = 1; id <= 8; ++id) {
    threads.emplace_back([id] {
      for (int round = 0; round < 100; ++round) {
        EXPECT_EQ(ng_set_forced_kernels(round % 2 == 0 ? "cpu_reference" : ""), NG_OK);
        OnesGemm own(id, 1 + round % 3, 128);
        EXPECT_EQ(ng_fp8_block_gemm(&own.args, nullptr), NG_OK);
        EXPECT_TRUE(own.out_is(48));
        own.args.n_offset = id;
        EXPECT_TRUE(fails_with(ng_fp8_block_gemm(&own.args, nullptr), format("is %d;", id)));
      }
    });
  }
}

}  // namespace
}  // namespace ng::testing
