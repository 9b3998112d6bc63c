// Every operation of the C API at and past its limits. No tensor has data, and none may be read.
#include <algorithm>
#include <array>

#include "core/text.hpp"
#include "every_operation.hpp"

namespace ng::testing::every {
namespace {

constexpr int64_t kLimit = (int64_t{1} << 31) - 4096;

TEST(Limits, EveryEntryPointRefusesWhatLiesPastThem) {
  const std::vector<std::pair<Sizes, const char*>> cases{
      {{2, kLimit + 1, 32, 32}, "each extent should be from 0 to 2147479552"},
      {{2, -1, 32, 32}, "negative|each extent"},
      {{2, 32, 32, (int64_t{1} << 36) + 32}, "each extent|2^56"},
      {{2, INT64_MAX, 32, 32}, "each extent|2^56"},
      {{2, 1 << 30, 1 << 30, 1 << 30}, "2^56"},
      {{1 << 30, 1 << 30, 1 << 30, 1 << 30}, "2^56"},  // A product of 0, modulo 2^64.
  };
  for (const auto& [name, operation] : operations()) {
    ng_plan plan = new_plan();
    ASSERT_EQ(operation({2, 32, 32, 32}, &plan, nullptr), NG_OK) << name << ": " << ng_last_error();
    for (const auto& [sizes, reasons] : cases) {
      for (ng_plan* report : {&plan, static_cast<ng_plan*>(nullptr)}) {
        EXPECT_EQ(operation(sizes, report, nullptr), NG_INVALID_ARGUMENT) << name;
        const std::string error = ng_last_error();
        EXPECT_TRUE(std::ranges::any_of(
            split(reasons, "|"),
            [&](auto reason) { return error.find(reason) != std::string::npos; }))
            << name << ": " << error;
      }
    }
  }
}

// Under UndefinedBehaviorSanitizer this also shows that no cost model or schedule overflows.
TEST(Limits, TheLargestCallsArePlannedOrRefused) {
  constexpr std::array<int64_t, 4> kExtents{64, 1 << 24, 1 << 26, kLimit};
  const auto visit = [](void* name, const char* label, double estimated_us, const char*) {
    EXPECT_GE(estimated_us, 0) << static_cast<const char*>(name) << ", " << label;
  };
  for (const char* model : {"h100", "l40s"}) {
    ng_device_info device{};
    device.size = sizeof(device);
    ASSERT_EQ(ng_describe_model(model, &device), NG_OK);
    for (const auto& [name, operation] : operations()) {
      int planned = 0;
      for (int at = 0; at < 3 * 64; ++at) {
        const Sizes s{std::array<int64_t, 3>{1, 4096, kLimit}.at(at / 64), kExtents.at(at % 4),
                      kExtents.at(at / 4 % 4), kExtents.at(at / 16 % 4)};
        ng_plan plan = new_plan();
        plan.device = &device;
        plan.visit = visit;
        plan.context = const_cast<char*>(name);
        const ng_status status = operation(s, &plan, nullptr);
        planned += status == NG_OK ? 1 : 0;
        EXPECT_LE(status, NG_UNSUPPORTED) << name << ": " << ng_last_error();
        EXPECT_LT(plan.scratch_bytes, size_t{1} << 62) << name;
      }
      EXPECT_GT(planned, 1) << name;
    }
  }
}

}  // namespace
}  // namespace ng::testing::every
