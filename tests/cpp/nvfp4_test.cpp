// NVFP4's arithmetic, its CPU quantiser at every level, and the planning of the SM120 kernel.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <set>
#include <vector>

#include "core/device_models.hpp"
#include "core/nvfp4_arithmetic.hpp"
#include "cpu/nvfp4_kernels.hpp"
#include "cuda/sm120/layout.hpp"
#include "registry/planner.hpp"

namespace ng {
namespace {

TEST(Nvfp4, RoundsToTheNearestCodeAndTiesToEven) {
  for (uint32_t code = 0; code < 7; ++code) {
    const float midpoint = (e2m1_to_float(code) + e2m1_to_float(code + 1)) / 2;
    EXPECT_EQ(scaled_to_e2m1(e2m1_to_float(code + 8), 1), code + 8);
    EXPECT_EQ(scaled_to_e2m1(std::nextafter(midpoint, 0.0F), 1), code);
    EXPECT_EQ(scaled_to_e2m1(midpoint, 1), code + code % 2);
    EXPECT_EQ(scaled_to_e2m1(std::nextafter(midpoint, 9.0F), 1), code + 1);
  }
  for (const float large : {6.0F, 7.0F, 1e7F, 3e38F, INFINITY, NAN}) {
    EXPECT_EQ(scaled_to_e2m1(large, 1), 7);
  }
}

TEST(Nvfp4, EveryLevelQuantizesAsTheReferenceDoes) {
  constexpr int64_t kRows = 9;
  constexpr int64_t kBlocks = 35;
  constexpr int64_t kCols = kBlocks * kNvfp4Block;
  std::mt19937 random(1);
  std::vector<uint16_t> values(kRows * kCols);
  for (uint16_t& value : values) value = float_to_bf16(std::normal_distribution<float>()(random));
  float global_scale = 600;

  const auto run = [&](const Kernel<Nvfp4Problem>& kernel, size_t rank) {
    std::vector<uint8_t> codes(kRows * kCols / 2, 0xFF);
    std::vector<uint8_t> scales(size_t{16} * 36, 0xFF);
    const Nvfp4Problem problem{.rows = kRows,
                               .blocks = kBlocks,
                               .values = {values.data(), NG_BFLOAT16, 0, kCols, 1},
                               .codes = {codes.data(), NG_UINT8, 0, kCols / 2, 1},
                               .global_scale = {&global_scale, NG_FLOAT32},
                               .scale = {scales.data(), NG_UINT8, 0, 36, 1},
                               .layout = ScaleLayout::k8x4};
    const Target target{&cpu_device(), {}};
    std::vector<Config> configs(kernel.configure ? 0 : 1);
    if (kernel.configure) kernel.configure(problem, target, configs);
    EXPECT_TRUE(kernel.launch(problem, configs.at(rank % configs.size()), {target}).ok());
    return std::pair{codes, scales};
  };
  const auto kernels = cpu::nvfp4_kernels();
  for (size_t rank = 0; rank < 3; ++rank) EXPECT_EQ(run(kernels[0], rank), run(kernels[1], 0));
}

TEST(Sm120, LoadsOfFragmentsMeetNoBankTwice) {
  for (int first = 0; first < 256; first += 8) {
    for (int piece = 0; piece < sm120::kPieces; ++piece) {
      std::set<int> banks;
      for (int row = first; row < first + 8; ++row) {
        banks.insert(sm120::piece_offset(row, piece) % 128);
      }
      EXPECT_EQ(banks.size(), 8);
    }
  }
}

TEST(Sm120, IsPlannedOnlyOnceItIsChecked) {
  DeviceInfo card;
  ASSERT_TRUE(describe_model("rtx5090", card).ok());
  const auto planned = [&](int64_t m) {
    GemmProblem problem;
    problem.m = m;
    problem.n = problem.k = 4096;
    problem.x.format = problem.w.format = formats::kNvfp4;
    problem.x.codes = problem.w.codes = {nullptr, NG_UINT8, 0, 2048, 1};
    problem.x.scales = problem.w.scales = {nullptr, NG_UINT8, 0, 256, 1};
    problem.epilogue.out = {nullptr, NG_BFLOAT16, 0, 4096, 1};
    registry::Plan plan;
    EXPECT_TRUE(registry::make_plan(registry::kernels_for<GemmProblem>(), problem,
                                    {kNvfp4Gemm, {&card, {}}, false}, plan)
                    .ok());
    return plan.label;
  };
  EXPECT_TRUE(planned(1).starts_with("portable"));
  card.nvfp4_checked = 1;
  EXPECT_EQ(planned(1), "sm120_nvfp4:tokens=32");
  EXPECT_EQ(planned(4096), "sm120_nvfp4:tokens=128");
}

}  // namespace
}  // namespace ng
