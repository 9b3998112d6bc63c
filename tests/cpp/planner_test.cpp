// The planner's rules, on made-up kernels.
#include "registry/planner.hpp"

#include "api_support.hpp"
#include "core/log.hpp"
#include "ops/dispatch.hpp"
#include "registry/plan_cache.hpp"

namespace ng::testing {
namespace {

using registry::Plan;

struct Toy {
  const char* tuned_refusal = nullptr;
};

Kernel<Toy> toy_kernel(const char* name, int min_capability, int max_capability, int priority) {
  return {.info = {.name = name,
                   .operation = "toy",
                   .min_capability = min_capability,
                   .max_capability = max_capability,
                   .priority = priority},
          .configure = {},
          .launch = [](const Toy&, const Config&, const Launch&) { return Status{}; }};
}

Kernel<Toy> tuned_kernel(const char* name, double unsplit_us) {
  Kernel<Toy> kernel = toy_kernel(name, 90, 90, kTunedPriority);
  kernel.info.parameters = {"split", "stages"};
  kernel.configure = [=](const Toy& toy, const Target&, std::vector<Config>& configs) {
    for (const int split : {1, 2}) {
      for (const int stages : {3, 4}) {
        configs.push_back({{split, stages}, unsplit_us / split - stages, 0});
      }
    }
    return toy.tuned_refusal;
  };
  return kernel;
}

class Planner : public ::testing::Test {
 protected:
  Planner() { kernels.back().info.operation = "other"; }

  // The label, or else the error.
  std::string choose(const char* forced = nullptr) {
    request.forced = {};
    Status status;
    if (forced != nullptr) {
      status = parse_label(registry::entries_of(kernels), forced, "kernel", request.forced);
    }
    if (status.ok()) status = make_plan(kernels, toy, request, plan);
    return status.ok() ? plan.label : status.message;
  }

  std::vector<Kernel<Toy>> kernels{
      toy_kernel("host", 0, 0, kReferencePriority),
      toy_kernel("portable", 80, kAnyLaterCapability, kPortablePriority), tuned_kernel("slow", 200),
      tuned_kernel("fast", 40), toy_kernel("stranger", 80, 90, kTunedPriority + 1)};
  DeviceInfo device = narrowgemm::describe_model("h100");
  registry::Request request{.operation = "toy", .target = {&device, {}}};
  Toy toy;
  Plan plan;
};

TEST_F(Planner, PriorityComesBeforeTheEstimate) {
  EXPECT_EQ(choose(), "fast:split=2,stages=4");
  EXPECT_EQ(plan.kernel, 3U);
  EXPECT_EQ(plan.config.estimated_us, 16);
}

TEST_F(Planner, CapabilityBoundsTheChoice) {
  for (const auto& [capability, expected] :
       {std::pair{0, "host"}, {80, "portable"}, {120, "portable"}}) {
    device.capability = capability;
    EXPECT_EQ(choose(), expected);
  }
  device.capability = 75;
  EXPECT_TRUE(contains(choose(), "no kernel can run this toy on a GPU of compute capability 7.5"));
}

TEST_F(Planner, MissingCodeMattersOnlyOnARealDevice) {
  kernels[3].launch = nullptr;
  EXPECT_EQ(choose(), "slow:split=2,stages=4");
  EXPECT_TRUE(contains(choose("fast"), "this build does not hold its code"));
  request.must_be_built = false;
  EXPECT_EQ(choose(), "fast:split=2,stages=4");
}

TEST_F(Planner, ForcingFixesAnySubsetOfParameters) {
  EXPECT_EQ(choose("portable"), "portable");
  EXPECT_EQ(choose("slow"), "slow:split=2,stages=4");
  EXPECT_EQ(choose("slow:stages=3"), "slow:split=2,stages=3");
  EXPECT_EQ(choose("slow:stages=3,split=1"), "slow:split=1,stages=3");
}

TEST_F(Planner, ForcingErrorsSayWhatToChange) {
  EXPECT_TRUE(contains(choose("fsat"), "unknown kernel; it should be a name such as fast"));
  EXPECT_TRUE(contains(choose("fast:rows=1"), "no parameter \"rows\"; it has split, stages"));
  for (const char* label : {"fast:split", "fast:split=", "fast:split=2x", "fast:split=1,split=2"}) {
    EXPECT_TRUE(contains(choose(label), "should give split once, as split=<integer>"));
  }
  EXPECT_TRUE(contains(choose("fast:split=3"), "none of its configurations"));
  EXPECT_TRUE(contains(choose("host"), "it runs on the CPU"));
  toy.tuned_refusal = "K is 0";
  EXPECT_EQ(choose("fast"), "kernel is \"fast\", which cannot run this call: K is 0");
}

TEST_F(Planner, OnlyAnUnforcedFallbackForALayoutIsAFault) {
  toy.tuned_refusal = "K is 0";
  EXPECT_EQ(choose(), "portable");
  EXPECT_STREQ(plan.layout_fault, nullptr);
  toy.tuned_refusal = "layout: x is transposed";
  EXPECT_EQ(choose(), "portable");
  EXPECT_STREQ(plan.layout_fault, "x is transposed");
  EXPECT_EQ(choose("portable"), "portable");
  EXPECT_STREQ(plan.layout_fault, nullptr);
}

TEST_F(Planner, VisitsCandidatesBestFirstAndThenRefusals) {
  std::vector<std::string> heard;
  request.visit = [&](const char* label, double, const char* refusal) {
    heard.push_back(refusal == nullptr ? label : format("%s: %s", label, refusal));
  };
  choose();
  ASSERT_EQ(heard.size(), 10U);
  EXPECT_EQ(heard[0], plan.label);
  EXPECT_EQ(heard[7], "slow:split=1,stages=3");
  EXPECT_EQ(heard[8], "portable");
  EXPECT_EQ(heard[9], "host: it runs on the CPU");
}

TEST(PlanCache, IsBoundedAndExact) {
  const auto key_of = [](size_t number) {
    PlanKey key;
    key.add(number);
    return key;
  };
  registry::PlanCache cache;
  for (size_t number = 0; number < 3 * registry::PlanCache::kCapacity; ++number) {
    ASSERT_EQ(cache.find(key_of(number), "a"), nullptr);
    Plan plan;
    plan.kernel = number;
    cache.insert(key_of(number), "a", plan);
    ASSERT_EQ(cache.find(key_of(number), "a")->kernel, number);
    ASSERT_EQ(cache.find(key_of(number), "b"), nullptr);
    ASSERT_LE(cache.size(), registry::PlanCache::kCapacity);
  }
}

TEST(Dispatch, ChecksTheScratch) {
  alignas(16) char scratch[80];
  Plan plan;
  plan.config.scratch_bytes = 64;
  const auto status_with = [&](void* data, size_t bytes) {
    ng_call call{};
    call.scratch = data;
    call.scratch_bytes = bytes;
    Launch launch;
    return ops::Dispatch("toy", NG_CPU, call, nullptr)
        .begin_launch(plan, plan.config.scratch_bytes, launch)
        .code;
  };
  EXPECT_EQ(status_with(scratch, 64), NG_OK);
  EXPECT_EQ(status_with(scratch, 63), NG_SCRATCH_TOO_SMALL);
  EXPECT_EQ(status_with(nullptr, 64), NG_SCRATCH_TOO_SMALL);
  EXPECT_EQ(status_with(scratch + 8, 64), NG_INVALID_ARGUMENT);
}

TEST(Dispatch, WarnsOfALayoutFault) {
  static std::string warning;
  set_log_handler([](int32_t, const char* text) { warning = text; }, NG_LOG_WARNING);
  Plan plan;
  plan.layout_fault = "x is transposed";
  ops::Dispatch("toy", NG_CPU, {}, nullptr).log_new_plan(plan, "M = 1");
  set_log_handler(nullptr, NG_LOG_WARNING);
  EXPECT_EQ(warning, "toy falls back to a slower kernel because of a layout: x is transposed");
}

}  // namespace
}  // namespace ng::testing
