// Plans for devices that a caller describes, with any figures, any limit on SMs and any label.
// Under UndefinedBehaviorSanitizer this also shows that no planner overflows.
#include <cmath>
#include <random>

#include "every_operation.hpp"

namespace ng::testing::every {
namespace {

ng_device_info model(const char* name) {
  ng_device_info device{};
  device.size = sizeof(device);
  EXPECT_EQ(ng_describe_model(name, &device), NG_OK);
  return device;
}

std::vector<int32_t*> figures(ng_device_info& device) {
  std::vector<int32_t*> all{
      &device.capability,          &device.sm_count,  &device.shared_bytes_per_block,
      &device.shared_bytes_per_sm, &device.clock_mhz, &device.memory_gb_per_s,
      &device.nvfp4_checked};
  for (int32_t& count : device.clusters) all.push_back(&count);
  return all;
}

class Draws {
 public:
  explicit Draws(unsigned seed) : engine_(seed) {}

  size_t below(size_t count) { return engine_() % count; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  // Mostly of a size that may pass the checks, so that the planners see it.
  int32_t figure() {
    if (below(6) == 0) return among({INT32_MIN, -1, 0, INT32_MAX - 1, INT32_MAX});
    const int32_t power = 1 << below(below(4) == 0 ? 31 : 20);
    return below(2) == 0 ? power : static_cast<int32_t>(1 + below(power));
  }

  ng_device_info device() {
    ng_device_info device = model(among({"h100", "h100", "a100", "l40s", "rtx5090", "b200"}));
    if (below(3) == 0) {
      device.shared_bytes_per_sm = among({2048, 20000, 50000, 100000, 1 << 19});
      device.shared_bytes_per_block = device.shared_bytes_per_sm - among({0, 1024, 1024, 1500});
    }
    if (below(3) == 0) device.sm_count = among({1, 2, 7, 1 << 14});
    if (below(3) == 0) std::ranges::fill(device.clusters, among({1, 3, 1 << 14}));
    const std::vector<int32_t*> all = figures(device);
    for (size_t left = below(3); left > 0; --left) *all[below(all.size())] = figure();
    return device;
  }

  Sizes sizes() {
    const auto extent = [&] { return among<int64_t>({32, 256, 512, 7168, 520192, 1 << 24}); };
    return {among<int64_t>({1, 1, 8, 4096}), below(2) == 0 ? among({1, 16, 100}) : extent(),
            extent(), extent()};
  }

 private:
  std::mt19937 engine_;
};

class SmLimit {
 public:
  explicit SmLimit(int32_t sms) { ng_set_option(NG_OPTION_NUM_SMS, sms); }
  ~SmLimit() { ng_set_option(NG_OPTION_NUM_SMS, 0); }
};

void expect_a_time(void* /*context*/, const char* label, double estimated_us, const char*) {
  EXPECT_TRUE(std::isfinite(estimated_us) && estimated_us >= 0) << label << ": " << estimated_us;
}

TEST(DescribedDevice, AFigureThatNoGpuHasIsRefusedByName) {
  const ng_fp8_block_gemm_args args = gemm_args(16, 256, 512);
  const auto plan_with = [&](auto change) {
    ng_device_info device = model("h100");
    change(device);
    ng_plan plan = new_plan();
    plan.device = &device;
    return ng_fp8_block_gemm_plan(&args, nullptr, &plan);
  };
  EXPECT_TRUE(fails_with(plan_with([](auto& d) { d.sm_count = INT32_MAX; }), "sm_count is 2147"));
  EXPECT_TRUE(fails_with(plan_with([](auto& d) { d.clusters[3] = -1; }), "clusters[3] is -1"));
  EXPECT_TRUE(fails_with(plan_with([](auto& d) { d.shared_bytes_per_sm = 4096; }),
                         "shared_bytes_per_block is 232448; it should be from 1 to 3072"));
  EXPECT_EQ(plan_with([](auto& d) { d.sm_count = 114; }), NG_OK);
}

TEST(DescribedDevice, AnyFiguresGiveAPlanOrAStatus) {
  constexpr unsigned kSeeds = 600;
  for (const auto& [name, operation] : operations()) {
    unsigned planned = 0;
    for (unsigned seed = 0; seed < kSeeds; ++seed) {
      SCOPED_TRACE(std::string(name) + ", seed " + std::to_string(seed));
      Draws draw(seed);
      const ng_device_info device = draw.device();
      const Sizes sizes = draw.sizes();
      const SmLimit limit(draw.below(3) == 0 ? draw.figure() : 0);
      ng_plan plan = new_plan();
      plan.device = &device;
      plan.visit = expect_a_time;
      const ng_status status = operation(sizes, &plan, nullptr);
      ASSERT_LE(status, NG_UNSUPPORTED) << ng_last_error();
      if (status != NG_OK) continue;
      ++planned;
      EXPECT_LT(plan.scratch_bytes, size_t{1} << 62);

      // The label of a valid plan forces that plan. With another last parameter, it may be refused.
      // That of an expert layer or an MLP may not suit both of its GEMMs.
      const std::string_view kind = name;
      if (kind == "experts" || kind.starts_with("moe") || kind.starts_with("mlp")) continue;
      const std::string label = plan.label;
      ASSERT_EQ(operation(sizes, &plan, label.c_str()), NG_OK) << label << ": " << ng_last_error();
      EXPECT_EQ(plan.label, label);
      const size_t equals = label.rfind('=');
      if (equals == std::string::npos) continue;
      const std::string value =
          draw.among({"0", "-1", "2147483647", "-2147483648", "99999999999999999999", ""});
      const std::string absurd = label.substr(0, equals + 1) + value;
      const ng_status forced = operation(sizes, &plan, absurd.c_str());
      EXPECT_TRUE(forced == NG_OK ? plan.label == absurd : forced <= NG_UNSUPPORTED) << absurd;
    }
    EXPECT_GT(planned, kSeeds / 5) << name;
  }
}

}  // namespace
}  // namespace ng::testing::every
