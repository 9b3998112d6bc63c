// What the portable GEMMs offer on each card, under builds for various architectures.
#include "cuda/portable/pipelined_plan.hpp"

#include <gtest/gtest.h>

#include <set>
#include <string>

#include "core/device_models.hpp"
#include "core/grouping.hpp"
#include "cuda/portable/gemm_kernels.hpp"
#include "registry/planner.hpp"

namespace ng::portable {
namespace {

constexpr const char* kWheel = "80 89 90a 100 120 120a 121a";
constexpr std::array kCards{"a100", "l40s", "rtx4090", "rtx5090", "h20", "b200"};

struct Kind {
  const char* operation;
  Format x;
  Format w;
  GroupLayout layout = GroupLayout::kDense;
};

constexpr std::array<Kind, 13> kFormats{{
    {"fp8_block_gemm", formats::kFp8Group, formats::kFp8Block},
    {"fp8_block_gemm", formats::kFp8Group, formats::kFp8Block, GroupLayout::kMasked},
    {"fp8_block_gemm", formats::kFp8Group, formats::kFp8Block, GroupLayout::kEnds},
    {"fp8_scaled_gemm", formats::kFp8Row, formats::kFp8Row},
    {"gemm", formats::kBf16, formats::kBf16},
    {"gemm", formats::kF16, formats::kF16},
    {"nvfp4_gemm", formats::kNvfp4, formats::kNvfp4},
    {"nvfp4_gemm", formats::kNvfp4, formats::kNvfp4, GroupLayout::kBatch},
    {"nvfp4_gemm", formats::kBf16, formats::kNvfp4},
    {"nvfp4_gemm", formats::kF16, formats::kNvfp4},
    {"w4_gemm", formats::kBf16, formats::kMxfp4},
    {"w4_gemm", formats::kFp8Group, formats::kMxfp4},
    {"w4_gemm", formats::kF16, formats::kMxfp4, GroupLayout::kEnds},
}};

GemmProblem problem_of(const Kind& format, int64_t m, int64_t n, int64_t k) {
  GemmProblem problem;
  problem.m = m;
  problem.n = n;
  problem.k = k;
  problem.x.format = format.x;
  problem.w.format = format.w;
  problem.x.codes = {nullptr, format.x.dtype(), 0, round_up(k, 32), 1};
  problem.w.codes = {nullptr, format.w.dtype(), 0, round_up(k, 32), 1};
  problem.x.scales = {nullptr, format.x.packed() ? NG_UINT8 : NG_FLOAT32, 0, 4, 1};
  problem.w.scales = {nullptr, format.w.packed() ? NG_UINT8 : NG_FLOAT32, 0, 4, 1};
  problem.grouping = {.layout = format.layout,
                      .groups = format.layout == GroupLayout::kDense ? 1 : 8};
  return problem;
}

DeviceInfo card(const char* model) {
  DeviceInfo info{};
  EXPECT_TRUE(describe_model(model, info).ok());
  return info;
}

std::string choice(const char* model, const char* architectures, const Kind& format, int64_t m) {
  const DeviceInfo device = card(model);
  const auto kernels = gemm_kernels(architectures);
  const registry::Request request{format.operation, {&device, {}}, /*must_be_built=*/false};
  registry::Plan plan;
  EXPECT_TRUE(registry::make_plan(kernels, problem_of(format, m, 4096, 7168), request, plan).ok());
  return kernels[plan.kernel].info.name;
}

TEST(PortablePlan, TheFp8InstructionIsUsedOnlyWhereTheCardAndItsCodeHaveIt) {
  const std::set<std::string> later{"l40s", "rtx4090", "rtx5090", "h20"};
  // The cards that get it. The others run an older architecture's code or PTX, or emulate it.
  for (const auto& [architectures, with_fp8] :
       std::vector<std::pair<const char*, std::set<std::string>>>{{kWheel, later},
                                                                  {"80 89", later},
                                                                  {"80", {}},
                                                                  {"80 86", {}},
                                                                  {"80 90a", {"h20"}},
                                                                  {"80 90", {"h20", "rtx5090"}}}) {
    for (const char* model : kCards) {
      for (const Kind& format : kFormats) {
        const bool fp8 = format.w.bits() == 8 && with_fp8.contains(model);
        for (const int64_t m : {1, 4096}) {
          EXPECT_EQ(choice(model, architectures, format, m),
                    fp8 ? "portable_sm89" : "portable_sm80")
              << model << ", " << architectures << ", " << format.operation;
        }
      }
    }
  }
}

void expect_runnable(const GemmProblem& problem, Form form, const Config& config,
                     const Target& target) {
  const Tuning tuning = tuning_of(problem, form, config);
  const Variant variant = variant_at(tuning.variant);
  ASSERT_EQ(variant.recipe == Recipe::kE4m3, form == Form::kSm89);
  ASSERT_EQ(variant.w_bits(), problem.w.format.bits());
  ASSERT_EQ(variant.bf16(), problem.x.codes.dtype == NG_BFLOAT16);
  ASSERT_LE(variant.shared_bytes(tuning.stages, tuning.ways),
            target.device->shared_bytes_per_block);
  ASSERT_GE(resident_blocks(tuning, *target.device), 1);
  ASSERT_TRUE(tuning.stages >= (variant.streams() ? 1 : 2) && tuning.stages <= kMaxStages);
  ASSERT_EQ(ceil_div(problem.k, part_depth(problem, tuning)), tuning.split);
  ASSERT_TRUE(tuning.split == 1 || !problem.grouping.present());
  ASSERT_TRUE(tuning.split * tuning.ways == 1 || !target.options.batch_invariant);
  ASSERT_TRUE(tuning.ways == 1 || variant.streams());
  ASSERT_TRUE(!tuning.balanced || (tuning.split == 1 && !variant.streams() &&
                                   !problem.grouping.present() && !target.options.batch_invariant));
  ASSERT_EQ(config.tile_tokens, variant.swapped ? variant.rows : variant.tokens);
  ASSERT_TRUE(!variant.swapped || (problem.n <= problem.m && !problem.grouping.present() &&
                                   !target.options.batch_invariant));
  ASSERT_GE(config.scratch_bytes, tile_list_bytes(problem, variant.tokens));
  ASSERT_EQ(scratch_layout(oriented(problem, variant), tuning, target).parts % 16, 0U);
  ASSERT_TRUE(config.estimated_us > 0 && config.estimated_us < 1e9);
}

TEST(PortablePlan, EveryConfigurationFitsItsCard) {
  for (const char* model : kCards) {
    const DeviceInfo device = card(model);
    std::set<int> variants;
    for (const Kind& format : kFormats) {
      for (const auto& [m, n, k] : std::vector<std::array<int64_t, 3>>{{1, 1, 16},
                                                                       {3, 576, 7168},
                                                                       {17, 131, 1040},
                                                                       {100, 4096, 512},
                                                                       {4096, 576, 512},
                                                                       {4096, 7168, 16384}}) {
        const GemmProblem problem = problem_of(format, m, n, k);
        for (const Form form : {Form::kSm80, Form::kSm89}) {
          if (form == Form::kSm89 && format.w.bits() != 8) continue;
          for (const Options& options :
               {Options{}, Options{.num_sms = 3}, Options{.batch_invariant = true}}) {
            const Target target{&device, options};
            std::vector<Config> configs;
            ASSERT_EQ(configure_pipelined(problem, form, target, configs), nullptr);
            ASSERT_FALSE(configs.empty());
            for (const Config& config : configs) {
              ASSERT_NO_FATAL_FAILURE(expect_runnable(problem, form, config, target)) << model;
              variants.insert(tuning_of(problem, form, config).variant);
            }
          }
        }
      }
    }
    for (int index = 0; index < kVariantCount; ++index) {
      const Variant variant = variant_at(index);
      const bool fits = variant.shared_bytes(2, 1) <= device.shared_bytes_per_block;
      EXPECT_EQ(variants.contains(index), fits) << model << ", " << index;
      EXPECT_TRUE(fits || variant.rows == 256) << model << ", " << index;
    }
  }
}

}  // namespace
}  // namespace ng::portable
