// The dense loop's index arithmetic and planning, run as host code.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/dense/plan.hpp"

namespace ng::sm90::dense {
namespace {

constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}};

GemmProblem layer_of(const Design& design, int64_t m, int64_t n, int64_t k) {
  const Format w = design.recipe().w;
  const int64_t pitch = round_up(k, 16);
  GemmProblem problem;
  problem.m = m;
  problem.n = n;
  problem.k = k;
  problem.x = {.codes = {nullptr, w.dtype(), 0, pitch, 1},
               .scales = {nullptr, NG_FLOAT32, 0, 1, round_up(m, 4)},
               .format = pairing_of(w).x};
  problem.w = {.codes = problem.x.codes, .scales = {nullptr, NG_FLOAT32, 0, 1, n}, .format = w};
  problem.epilogue.out = {nullptr, NG_BFLOAT16, 0, n, 1};
  return problem;
}

TEST(DenseOrder, VisitsEveryTileOnceAndPairsBlocksThatShareLoads) {
  std::mt19937 random(0);
  const auto up_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  int uneven_bands = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    SCOPED_TRACE(trial);
    const Design& design = kDesigns[random() % kDesigns.size()];
    const Cluster cluster = kClusters[trial % 3];
    const int rows = cluster.m * up_to(trial % 2 == 0 ? 3 : 90);
    const int cols = cluster.n * up_to(9);
    const int m = (rows - 1) * design.tokens + up_to(design.tokens);
    const int n = (cols - 1) * design.rows + up_to(design.rows);
    const int capacity = up_to(132);
    const Order order = order_of(layer_of(design, m, n, up_to(9000)), design, cluster, capacity);
    ASSERT_EQ(order.clusters, std::min(capacity, rows * cols / cluster.size()));
    uneven_bands += order.last_band.value() != order.band.value();

    std::vector<int> visits(static_cast<size_t>(rows) * cols);
    for (int block = 0; block < order.clusters * cluster.size(); ++block) {
      ASSERT_EQ(order.first_item(block), block / cluster.size());
      ASSERT_EQ(order.rank(block), block % cluster.size());
      for (int item = order.first_item(block); item < order.items; item += order.clusters) {
        const Origin tile = order.origin(design, item, order.rank(block));
        ASSERT_TRUE(tile.row >= 0 && tile.row < m && tile.row % design.tokens == 0);
        ASSERT_TRUE(tile.col >= 0 && tile.col < n && tile.col % design.rows == 0);
        ++visits[tile.row / design.tokens * cols + tile.col / design.rows];
        const Origin first = order.origin(design, item, 0);
        ASSERT_TRUE(cluster.m > 1 ? tile.col == first.col : tile.row == first.row);
      }
    }
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
  }
  EXPECT_GT(uneven_bands, 300);
}

TEST(DenseOrder, EndsInTheFarCornerOfTheLargestOutputs) {
  for (const Design& design : kDesigns) {
    for (const auto& [m, n] : {std::pair<int64_t, int64_t>{kMaxExtent, 8},
                               {1, kMaxExtent},
                               {int64_t{design.tokens} << 15, int64_t{design.rows} << 14}}) {
      const Order order = order_of(layer_of(design, m, n, 128), design, {}, 132);
      const Origin last = order.origin(design, order.items - 1, 0);
      EXPECT_EQ(last.row, (m - 1) / design.tokens * design.tokens);
      EXPECT_EQ(last.col, (n - 1) / design.rows * design.rows);
    }
  }
}

// Where TMA looks for a 16-bit element of a box with rows of `row_bytes`. A swizzle permutes the
// 16-byte chunks of a row: by the row's number among 8 if it has 128 bytes, and by that of its pair
// of rows among 4 if it has 64.
uint32_t place_in_box(int swizzle, uint32_t row_bytes, uint32_t row, uint32_t col) {
  uint32_t chunk = col / 8;
  if (swizzle == 128) chunk ^= row % 8;
  if (swizzle == 64) chunk ^= row / 2 % 4;
  return row * row_bytes + chunk * 16 + col % 8 * 2;
}

// Every width that a tile can have, whether or not it is compiled.
std::vector<Design> every_width() {
  std::vector<Design> designs;
  for (int rows = 16; rows <= 256; rows += 16) designs.push_back({tile(kBlock, 64, rows)});
  return designs;
}

TEST(DenseLayout, PutsTheOutputWhereTmaLooksForIt) {
  std::set<int> swizzles;
  for (const Design& design : every_width()) {
    SCOPED_TRACE(design.rows);
    const int cols = design.warp_box_cols();
    swizzles.insert(design.swizzle());
    ASSERT_EQ(design.rows % cols, 0);
    ASSERT_TRUE(design.swizzle() == 0 || design.swizzle() == 2 * cols);
    for (int row = 0; row < kWarpRows; ++row) {
      for (int col = 0; col < design.rows; ++col) {
        const uint32_t box = col / cols * kWarpRows * 2 * cols;
        ASSERT_EQ(output_offset(design, row, col),
                  box + place_in_box(design.swizzle(), 2 * cols, row, col % cols));
      }
    }
  }
  EXPECT_EQ(swizzles, (std::set{0, 64, 128}));
}

TEST(DenseLayout, AStepAlongARowFindsTheSamePlaceInEveryWarpsBoxes) {
  for (const Design& design : every_width()) {
    for (int warp = 0; warp < 16; ++warp) {
      const uint32_t boxes = kOutput + warp * design.warp_output_bytes();
      for (int lane = 0; lane < 32; ++lane) {
        const uint32_t start = boxes + output_offset(design, lane % 16, lane / 16 * 8);
        for (int col = 0; col < design.rows; col += 16) {
          ASSERT_EQ(output_along_row(design, start, col),
                    boxes + output_offset(design, lane % 16, col + lane / 16 * 8));
        }
      }
    }
  }
}

TEST(DenseLayout, FitsSharedMemoryWithEveryPartAligned) {
  for (const Design& design : kDesigns) {
    SCOPED_TRACE(testing::Message() << design.tokens << "x" << design.rows);
    EXPECT_LE(design.shared_bytes(), 227 * 1024);
    EXPECT_GE(design.stages(), kMinStages);
    EXPECT_LE(design.stages() * kPairBytes, kSlotBarriers);
    EXPECT_LE(kSlotBarriers + kSlots * kPairBytes, kOutput);
    EXPECT_LE(kOutput + design.tokens / kWarpRows * design.warp_output_bytes(), design.ring());

    // A swizzle follows the address, and repeats after eight of its spans.
    const int box_alignment = std::max(128, 8 * design.swizzle());
    EXPECT_EQ(kOutput % box_alignment, 0);
    EXPECT_EQ(kWarpRows * 2 * design.warp_box_cols() % box_alignment, 0);
    EXPECT_EQ(design.ring() % 1024, 0);
    EXPECT_EQ(design.stage_bytes() % 1024, 0);
    EXPECT_EQ(design.rows * kStageRowBytes % 1024, 0);
    EXPECT_EQ(design.x_scales() % 128, 0);
    EXPECT_EQ(design.x_scale_bytes() % 128, 0);

    // Several weight scales are read four at a time.
    EXPECT_EQ(design.slots() % 16, 0);
    EXPECT_GE(design.w_scale_bytes(), 4 * design.runs());
    EXPECT_EQ(design.w_scale_bytes() % (design.runs() > 1 ? 16 : 4), 0);
  }
}

TEST(DenseLayout, NoRunOfRowsStraddlesTwoScaleBlocks) {
  for (const Design& design : every_width()) {
    ASSERT_EQ(design.runs() * design.run_rows(), design.rows);
    for (int first = 0; first < design.rows * kScaleBlock; first += design.run_rows()) {
      ASSERT_EQ(first / kScaleBlock, (first + design.run_rows() - 1) / kScaleBlock);
    }
  }
}

// setmaxnreg would wait for ever for registers that the launch did not give.
TEST(DenseLayout, TradesNoMoreRegistersThanABlockHas) {
  for (const Design& design : kDesigns) {
    if (design.consumer_registers() == 0) continue;
    const int at_launch = 65536 / design.threads() / 8 * 8;
    EXPECT_LE(design.helper_registers() + design.consumers * design.consumer_registers(),
              at_launch * (1 + design.consumers));
  }
}

class DensePlan : public testing::Test {
 protected:
  using Clusters = std::set<std::pair<int, int>>;

  void SetUp() override {
    device_.size = sizeof(device_);
    ASSERT_EQ(ng_describe_model("h100", &device_), NG_OK);
    ASSERT_EQ(kernels_.size(), kDesigns.size());
  }

  // Empty if the kernel has a configuration.
  std::string refusal(size_t index, const GemmProblem& problem, int num_sms = 0) {
    configs_.clear();
    const char* reason = refusal_of(kernels_[index].info.takes, problem);
    if (reason == nullptr) {
      reason = kernels_[index].configure(problem, {&device_, {.num_sms = num_sms}}, configs_);
    }
    return reason != nullptr ? reason : configs_.empty() ? "no configuration" : "";
  }

  Clusters clusters(size_t index, int rows, int cols, int num_sms = 0) {
    const Design& design = kDesigns[index];
    const GemmProblem problem =
        layer_of(design, rows * design.tokens - 1, cols * design.rows - 8, 400);
    EXPECT_EQ(refusal(index, problem, num_sms), "");
    Clusters found;
    for (const Config& config : configs_) found.emplace(config.values[0], config.values[1]);
    return found;
  }

  DeviceInfo device_{};
  const std::vector<Kernel<GemmProblem>> kernels_ = gemm_kernels();
  std::vector<Config> configs_;
};

TEST_F(DensePlan, OffersPairsOnlyWhereEachBlockHasATileAndAnSm) {
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    EXPECT_EQ(clusters(index, 3, 5), (Clusters{{1, 1}}));
    EXPECT_EQ(clusters(index, 4, 1), (Clusters{{1, 1}, {2, 1}}));
    EXPECT_EQ(clusters(index, 1, 6), (Clusters{{1, 1}, {1, 2}}));
    EXPECT_EQ(clusters(index, 2, 2, 2), (Clusters{{1, 1}, {2, 1}, {1, 2}}));
    EXPECT_EQ(clusters(index, 2, 2, 1), (Clusters{{1, 1}}));
  }
}

TEST_F(DensePlan, TakesAnySizeOfLayerWithoutScratch) {
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    for (const auto& [m, n, k] : {std::array<int64_t, 3>{1, 8, 1},
                                  {3, 200, 129},
                                  {kMaxExtent, 8, 16},
                                  {2, kMaxExtent, 16},
                                  {70, 72, kMaxExtent}}) {
      ASSERT_EQ(refusal(index, layer_of(kDesigns[index], m, n, k)), "");
      for (const Config& config : configs_) {
        EXPECT_TRUE(std::isfinite(config.estimated_us) && config.estimated_us > 0);
        EXPECT_EQ(config.scratch_bytes, 0U);
      }
    }
  }
}

struct Change {
  const char* reason;
  std::function<void(GemmProblem&)> apply;
};

alignas(16) char memory[16];

TEST_F(DensePlan, RefusesWhatItsKernelsCannotDo) {
  const std::vector<Change> for_all = {
      {"16-bit rows", [](auto& p) { p.epilogue.out.dtype = NG_FLOAT32; }},
      {"an addend",
       [](auto& p) {
         p.epilogue.addend = {memory, NG_FLOAT32, 0, p.n, 1};
       }},
      {"an addend",
       [](auto& p) {
         p.epilogue.addend = {memory + 8, NG_BFLOAT16, 0, p.n, 1};
       }},
      {"16-bit rows", [](auto& p) { p.n -= 4; }},
      {"16-bit rows", [](auto& p) { p.epilogue.out.row_stride += 4; }},
      {"16-bit rows", [](auto& p) { p.epilogue.out.row_stride = int64_t{1} << 39; }},
      {"16-bit rows", [](auto& p) { p.epilogue.out.col_stride = 2; }},
      {"16-bit rows", [](auto& p) { p.epilogue.out.data = memory + 8; }},
      {"rows of x", [](auto& p) { p.x.codes.row_stride += 8; }},
      {"rows of x", [](auto& p) { p.x.codes.row_stride = 0; }},
      {"rows of w", [](auto& p) { p.w.codes.data = memory + 8; }},
      {"K is 0", [](auto& p) { p.k = 0; }},
      {"group", [](auto& p) { p.grouping.layout = GroupLayout::kEnds; }},
      {"", [](auto& p) { p.grouping.layout = GroupLayout::kBatch; }},
      {"too many tiles",
       [](auto& p) { p.m = p.n = p.epilogue.out.row_stride = p.x.scales.col_stride = 1 << 30; }},
  };
  const std::vector<Change> for_blocks = {
      {"FP32 scales", [](auto& p) { p.x.scales.dtype = NG_INT32; }},
      {"FP32 scales", [](auto& p) { p.w.scales.dtype = NG_INT32; }},
      {"along N", [](auto& p) { p.w.row_offset = 64; }},
      {"along K", [](auto& p) { p.w.k_offset = 64; }},
      {"", [](auto& p) { p.w.format = formats::kFp8Group; }},
      {"x's scales",
       [](auto& p) {
         p.x.scales = {nullptr, NG_FLOAT32, 0, 4, 1};
       }},
      {"x's scales", [](auto& p) { p.x.scales.row_stride = 0; }},
      {"x's scales", [](auto& p) { p.x.scales.col_stride = 0; }},
      {"x's scales", [](auto& p) { p.x.scales.col_stride = p.m; }},
      {"x's scales", [](auto& p) { p.x.scales.data = memory + 4; }},
  };
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    const GemmProblem layer = layer_of(kDesigns[index], 70, 200, 400);
    ASSERT_EQ(refusal(index, layer), "");
    std::vector<Change> changes = for_all;
    if (kDesigns[index].scales_stages()) {
      changes.insert(changes.end(), for_blocks.begin(), for_blocks.end());
    }
    for (const Change& change : changes) {
      SCOPED_TRACE(testing::Message() << "change " << &change - changes.data());
      GemmProblem problem = layer;
      change.apply(problem);
      const std::string reason = refusal(index, problem);
      ASSERT_NE(reason, "");
      ASSERT_NE(reason.find(change.reason), std::string::npos) << reason;
    }
  }
}

TEST_F(DensePlan, IgnoresTheStrideOfASingleTokenOrBlock) {
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    GemmProblem token = layer_of(kDesigns[index], 1, 200, 400);
    token.x.scales.row_stride = 7;
    EXPECT_EQ(refusal(index, token), "");
    GemmProblem block = layer_of(kDesigns[index], 70, 200, 128);
    block.x.scales.col_stride = 1;
    EXPECT_EQ(refusal(index, block), "");
    EXPECT_EQ(scale_pitch(block), 72);
  }
}

TEST_F(DensePlan, HasNoConfigurationOnACardWithTooLittleSharedMemory) {
  for (size_t index = 0; index < kDesigns.size(); ++index) {
    device_.shared_bytes_per_block = kDesigns[index].shared_bytes() - 1;
    EXPECT_NE(refusal(index, layer_of(kDesigns[index], 70, 200, 400)), "");
  }
}

}  // namespace
}  // namespace ng::sm90::dense
