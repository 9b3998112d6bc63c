// The 4-bit loops' plans for groups, and their walks and stores run as host code.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "core/device_models.hpp"
#include "cpu/token_tiles.hpp"
#include "cuda/sm90/w4_stream/plan.hpp"
#include "cuda/sm90/w4_tile/plan.hpp"

namespace ng::sm90::w4 {
namespace {

const DeviceInfo& h100() {
  static const DeviceInfo device = [] {
    DeviceInfo info{};
    EXPECT_TRUE(describe_model("h100", info).ok());
    return info;
  }();
  return device;
}

bool is_stacked(GroupLayout layout) {
  return layout == GroupLayout::kBatch || layout == GroupLayout::kMasked;
}

GemmProblem problem_of(GroupLayout layout, int groups, int m, int n, int k, Format x) {
  const auto operand = [&](Format format, int64_t rows, bool stacked) {
    const int64_t pitch = round_up(format.stored_cols(k), 16);
    const int64_t scale_pitch = round_up(k / 16, 4);
    Operand made{{nullptr, format.dtype(), stacked ? rows * pitch : 0, pitch, 1}, {}, format};
    if (format.packed()) {
      made.scales = {nullptr, NG_UINT8, stacked ? rows * scale_pitch : 0, scale_pitch, 1};
    }
    return made;
  };
  GemmProblem problem;
  problem.m = m;
  problem.n = n;
  problem.k = k;
  problem.x = operand(x, m, is_stacked(layout));
  problem.w = operand(formats::kNvfp4, n, groups > 1);
  problem.epilogue.out = {nullptr, NG_BFLOAT16, is_stacked(layout) ? m * n : 0, n, 1};
  problem.grouping = {layout, groups};
  if (is_listed(problem)) problem.grouping.index = {nullptr, NG_INT32, 0, 0, 1};
  return problem;
}

// For each row of the output, the group that the public header gives it.
std::vector<int> owners_of(const GemmProblem& problem, const std::vector<int32_t>& index) {
  const Grouping& grouping = problem.grouping;
  const auto m = static_cast<int>(problem.m);
  std::vector<int> owners(is_stacked(grouping.layout) ? grouping.groups * m : m, kNoGroup);
  for (int group = 0, start = 0; group < grouping.groups; ++group) {
    for (int row = 0; row < m; ++row) {
      const bool owns = !is_listed(problem) ? true
                        : grouping.layout == GroupLayout::kRowIndices
                            ? index[row] == group
                            : row >= start && row < index[group];
      if (owns) owners[row + (is_stacked(grouping.layout) ? group * m : 0)] = group;
    }
    if (grouping.layout != GroupLayout::kEnds) continue;
    start = std::max(start, round_up(std::max(index[group], 0), grouping.alignment));
  }
  return owners;
}

// What a launch stores, in runs of four columns.
class Stores {
 public:
  Stores(const GemmProblem& problem, const std::vector<int>& owners)
      : problem_(problem), owners_(owners), counts_(owners.size() * runs()) {}

  void add(int group, int row, int col) {
    const int64_t line = row + (is_stacked(problem_.grouping.layout) ? group * problem_.m : 0);
    if (row >= problem_.m || owners_[line] != group || col >= problem_.n || col % 4 != 0) {
      ++strays_;
    } else {
      ++counts_[line * runs() + col / 4];
    }
  }

  testing::AssertionResult each_once_by_its_group() const {
    if (strays_ > 0) return testing::AssertionFailure() << strays_ << " stores are misplaced";
    for (size_t i = 0; i < counts_.size(); ++i) {
      if (counts_[i] == (owners_[i / runs()] == kNoGroup ? 0 : 1)) continue;
      return testing::AssertionFailure() << "row " << i / runs() << ", column " << i % runs() * 4
                                         << " is stored " << counts_[i] << " times";
    }
    return testing::AssertionSuccess();
  }

 private:
  size_t runs() const { return ceil_div(problem_.n, 4); }

  const GemmProblem& problem_;
  const std::vector<int>& owners_;
  std::vector<int> counts_;
  int strays_ = 0;
};

// Calls `visit(place, tile)` for every block's tiles, and checks what all launches must keep to.
template <class Visit>
void walk(const GemmProblem& problem, Schedule schedule, const Target& target, Visit visit) {
  std::vector<TokenTile> tiles;
  int32_t size = 0;
  if (is_listed(problem)) {
    GemmProblem listed = problem;
    float sink = 0;
    listed.n = 1;
    listed.epilogue.out = {&sink, NG_FLOAT32};
    tiles = cpu::prepare_token_tiles(listed, schedule.tile_tokens);
    size = static_cast<int32_t>(tiles.size());
    schedule.list = {&size, tiles.data()};
  }
  const int split = schedule.tuning.split;
  const int blocks = schedule.clusters.value() * split;
  if (target.limits_sms()) {
    EXPECT_LE(blocks, target.sms());
  }
  EXPECT_EQ(schedule.shares[split - 1].k_end, ceil_div(problem.k, kStageK));
  for (int block = 0; block < blocks; ++block) {
    const Place place = place_of(schedule, block);
    int visits = 0;
    Tile tile;
    for (TileWalk<true> tiles_of(schedule, place); tiles_of.next(tile); ++visits)
      visit(place, tile);
    if (split > 1) {
      EXPECT_LE(visits, 1) << "the barrier for partial sums serves once";
    }
  }
}

// A load whose box is shorter than its tile would leave rows out.
template <int kBoxes>
void expect_a_box(const GemmProblem& problem, int tile_tokens, const TokenTile& tokens) {
  const auto heights =
      box_heights<kBoxes>(static_cast<int>(problem.m), tile_tokens, is_listed(problem));
  const int height = *std::lower_bound(heights.begin(), heights.end() - 1, tokens.count);
  EXPECT_TRUE(tokens.count > 0 && tokens.count <= height && height <= tile_tokens);
  EXPECT_TRUE(is_listed(problem) ? height <= problem.m : height == tokens.count);
}

StreamTuning tuning_of(const Config& config) {
  return {config.values[0], config.values[1], config.values[2], config.values[3]};
}

void run_stream(const GemmProblem& problem, const StreamDesign& design, const Config& config,
                const Target& target, Stores& stores) {
  const StreamTuning tuning = tuning_of(config);
  EXPECT_LE(layout_of(problem, design, tuning).total, target.device->shared_bytes_per_block);
  const Schedule schedule = schedule_of(problem, design, tuning, target);
  walk(problem, schedule, target, [&](const Place& place, const Tile& tile) {
    const auto [group, first_row, count] = tile.tokens;
    expect_a_box<2>(problem, design.tokens, tile.tokens);
    for (int thread = 0; thread < 32 * tuning.consumer_warps(); ++thread) {
      auto [slab, token, row] = sum_place(tuning, thread);
      const int col = tile.col + static_cast<int>(kSlab * slab + row);
      for (int left = count; left > 0; left -= 8 * tuning.teams, token += 8) {
        if (token < count && token % tuning.split == place.rank && col < problem.n) {
          stores.add(group, first_row + token, col);
        }
      }
    }
  });
}

void run_tile(const GemmProblem& given, const Design& design, const Config& config,
              const Target& target, Stores& stores) {
  const bool swapped = config.values[2] != 0;
  const GemmProblem problem = swapped ? with_roles_swapped(given) : given;
  const int tokens = design.shape.tokens;
  const Tuning tuning{
      .rows = design.shape.rows, .stages = config.values[1], .split = config.values[0]};
  const Schedule schedule = schedule_of(problem, design, tuning, target);
  walk(problem, schedule, target, [&](const Place& place, const Tile& tile) {
    const auto [group, first_row, count] = tile.tokens;
    expect_a_box<kTokenBoxes>(problem, tokens, tile.tokens);
    const bool by_tma =
        tuning.split == 1 && has_staged_output(given) && fills_box(tile.tokens, tokens, schedule.m);
    EXPECT_TRUE(by_tma || !swapped) << "only TMA transposes";
    const int end = by_tma ? std::min(first_row + tokens, schedule.m) : first_row + count;
    for (int col = tile.col; col < std::min(tile.col + tuning.rows, schedule.n); ++col) {
      if (owner_of(schedule, (col - tile.col) / kWarpRows) != place.rank) continue;
      if (!swapped && col % 4 != 0) continue;
      for (int row = first_row; row < end; row += swapped ? 4 : 1) {
        stores.add(group, swapped ? col : row, swapped ? row : col);
      }
    }
  });
}

// Returns the number of configurations.
template <class Designs, class Run>
size_t check_all(const std::vector<Kernel<GemmProblem>>& kernels, const Designs& designs, Run run,
                 const GemmProblem& problem, const std::vector<int>& owners, const Target& target) {
  size_t checked = 0;
  for (size_t i = 0; i < kernels.size(); ++i) {
    std::vector<Config> configs;
    if (refusal_of(kernels[i].info.takes, problem) != nullptr) continue;
    kernels[i].configure(problem, target, configs);
    for (const Config& config : configs) {
      SCOPED_TRACE(kernels[i].info.name + " " + testing::PrintToString(config.values));
      if (is_listed(problem)) {
        EXPECT_GE(config.scratch_bytes, tile_list_bytes(problem, config.tile_tokens));
      } else if (!problem.x.format.packed()) {
        EXPECT_EQ(config.scratch_bytes, 0U);
      }
      Stores stores(problem, owners);
      run(problem, designs[i], config, target, stores);
      EXPECT_TRUE(stores.each_once_by_its_group());
    }
    checked += configs.size();
  }
  return checked;
}

TEST(W4Groups, EveryElementIsStoredOnceByItsOwnGroup) {
  const auto streams = stream_kernels();
  const auto tiles = tile_kernels();
  std::mt19937 random(1);
  const auto draw = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int trial = 0; trial < 300 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const GroupLayout layout = every_grouping()[trial % 5];
    const int groups = layout == GroupLayout::kDense ? 1 : draw(1, is_stacked(layout) ? 5 : 24);
    const int m = draw(1, draw(0, 1) == 0 ? 24 : 600);
    const int n = draw(0, 1) == 0 ? draw(1, 300) : 8 * draw(1, 40);
    const Format x = std::array{formats::kBf16, formats::kF16, formats::kNvfp4}[trial % 3];
    GemmProblem problem = problem_of(layout, groups, m, n, 16 * draw(1, 200), x);

    const bool by_row = layout == GroupLayout::kRowIndices;
    std::vector<int32_t> index(by_row ? m : groups);
    std::ranges::generate(index, [&] { return draw(-2, (by_row ? groups : m) + 2); });
    if (draw(0, 3) > 0) std::ranges::sort(index);
    if (is_listed(problem)) {
      problem.grouping.index.data = index.data();
      problem.grouping.expected_rows = draw(0, 20);
    }
    if (layout == GroupLayout::kEnds && draw(0, 2) == 0) problem.grouping.alignment = draw(2, 128);

    Target target{&h100(), {}};
    target.options.num_sms = draw(0, 2) == 0 ? draw(1, 9) : 0;
    target.options.batch_invariant = draw(0, 5) == 0;
    const std::vector<int> owners = owners_of(problem, index);
    EXPECT_EQ(check_all(streams, kStreamDesigns, run_stream, problem, owners, target) == 0,
              target.options.batch_invariant);
    EXPECT_GT(check_all(tiles, kDesigns, run_tile, problem, owners, target), 0U);
  }
}

struct Choice {
  std::string name;
  Config config{.estimated_us = 1e30};
};

Choice choose(const GemmProblem& problem) {
  Choice best;
  for (const auto& kernels : {stream_kernels(), tile_kernels()}) {
    for (const auto& kernel : kernels) {
      std::vector<Config> configs;
      if (refusal_of(kernel.info.takes, problem) != nullptr) continue;
      kernel.configure(problem, {&h100(), {}}, configs);
      for (const Config& config : configs) {
        if (config.estimated_us < best.config.estimated_us) best = {kernel.info.name, config};
      }
    }
  }
  return best;
}

TEST(W4Groups, ExpertsStreamInDecodeAndTileInPrefill) {
  for (const auto& [experts, n, k] : {std::array{128, 1536, 2048}, std::array{128, 2048, 768},
                                      std::array{256, 4096, 7168}, std::array{256, 7168, 2048}}) {
    for (const int rows : {1, 2, 4, 8, 16, 128, 1024}) {
      GemmProblem problem =
          problem_of(GroupLayout::kEnds, experts, experts * rows, n, k, formats::kBf16);
      problem.grouping.expected_rows = rows;
      const auto [name, config] = choose(problem);
      SCOPED_TRACE(name + " for " + std::to_string(rows) + " rows");
      EXPECT_TRUE(name.starts_with(rows <= 16 ? "sm90_nvfp4_stream" : "sm90_nvfp4_tile"));
      if (rows > 16) continue;
      // The ring is deep enough to keep the memory busy, and does not stop between tiles.
      const StreamTuning tuning = tuning_of(config);
      const StreamDesign design{{formats::kNvfp4, formats::kBf16}, config.tile_tokens};
      const StreamLayout layout = layout_of(problem, design, tuning);
      const int blocks = schedule_of(problem, design, tuning, {&h100(), {}}).clusters.value();
      EXPECT_GE(layout.sums, kStreamRing + tuning.stages * layout.stage_bytes);
      EXPECT_GE(blocks / h100().sm_count * tuning.stages * tuning.rows * kStageRowBytes, 64 << 10);
    }
  }
}

}  // namespace
}  // namespace ng::sm90::w4
