#include "cuda/portable/lora_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

namespace ng::portable {
namespace lora {
namespace {

constexpr int kMaxExtentOfWeights = 1 << 24;
constexpr int kReservedBytesPerBlock = 1 << 10;

// The model's figures, in microseconds and bytes.
constexpr double kLaunchUs = 1.7;       // With the first load of the batch.
constexpr double kRoundTripUs = 0.8;    // To device memory.
constexpr double kItemUs = 0.4;         // To find an item's rows, and to store its results.
constexpr double kClusterUs = 0.3;      // To exchange partial sums.
constexpr double kSmBytesPerUs = 70e3;  // What one SM can draw from L2.
constexpr double kL2BytesPerSmUs = 40e3;

int folded_heads(const LoraProblem& problem) {
  return problem.head_stride == 0 ? problem.heads : 1;
}

// What a block of a kernel takes on, and needs.
struct Block {
  int rows;
  int columns;
  int shared_bytes;
  int most_per_sm;
  int split = 1;
};

Block block_of(const ShrinkLayout& layout) {
  return {layout.rows, layout.columns, layout.bytes(),
          kShrinkVariants.at(variant_of(layout)).blocks_per_sm, layout.split};
}

Block block_of(const ExpandLayout& layout) {
  return {layout.rows, layout.columns, layout.bytes(), ExpandLayout::kBlocksPerSm};
}

int items_per_tile(const LoraProblem& problem, const Block& block) {
  return ceil_div(problem.columns, block.columns) * (problem.heads / folded_heads(problem));
}

// The blocks or clusters that run at once; 0 if none can.
int resident_teams(const Block& block, const Target& target) {
  const DeviceInfo& device = *target.device;
  const int bytes = block.shared_bytes + kWalkerBytes;
  if (bytes > device.shared_bytes_per_block) return 0;
  const int per_sm = std::clamp(device.shared_bytes_per_sm / (bytes + kReservedBytesPerBlock), 1,
                                block.most_per_sm);
  const int teams =
      per_sm * (block.split == 1 ? device.sm_count : device.clusters[block.split - 1]);
  return target.limits_sms() ? std::min(teams, target.sms() / block.split) : teams;
}

Schedule schedule_of(const LoraProblem& problem, const Block& block, const Target& target) {
  const LoraBatch& batch = problem.batch;
  const int runs = std::min(batch.segments, batch.tokens);
  const int64_t most_tiles = runs + (batch.tokens * folded_heads(problem) - runs) / block.rows;
  const int items = items_per_tile(problem, block);
  return {Divisor(block.rows), Divisor(folded_heads(problem)),
          Divisor(ceil_div(problem.columns, block.columns)), Divisor(items),
          static_cast<int>(std::min<int64_t>(most_tiles * items, resident_teams(block, target)))};
}

// The work to expect, if the tokens are spread evenly and every adapter has the pool's rank.
struct Forecast {
  double runs;
  double rows;     // Of a tile.
  double columns;  // Likewise.
  double items;

  Forecast(const LoraProblem& problem, const Block& block) {
    const LoraBatch& batch = problem.batch;
    runs = std::min(batch.segments, batch.tokens);
    if (batch.permutation.present) runs = std::min<double>(runs, batch.pool_slots);
    const double run_rows = batch.tokens * folded_heads(problem) / runs;
    const double tiles = std::ceil(run_rows / block.rows);
    rows = run_rows / tiles;
    columns = static_cast<double>(problem.columns) / ceil_div(problem.columns, block.columns);
    items = runs * tiles * items_per_tile(problem, block);
  }
};

// The longest of: an SM's blocks in turn, each `serial_us` and its share of the SM's bandwidth; the
// traffic through L2; and that of device memory. The others overlap with it, but not wholly.
double estimate_us(const LoraProblem& problem, const Block& block, const Target& target,
                   double serial_us, double item_bytes, double bytes_per_row) {
  const Forecast work(problem, block);
  const double resident = resident_teams(block, target);
  const double sharing = std::ceil(std::min(work.items, resident) * block.split / target.sms());
  const double transfer_us = item_bytes / block.split / kSmBytesPerUs;
  const double blocks_us =
      std::ceil(work.items / resident) * std::max(serial_us + transfer_us, sharing * transfer_us);
  const double l2_us = work.items * item_bytes / (kL2BytesPerSmUs * target.sms());
  const double weight_bytes = 2.0 * problem.columns * problem.depth *
                              (problem.head_stride == 0 ? 1 : problem.heads) *
                              std::min<double>(work.runs, problem.batch.pool_slots);
  const double memory_us = (weight_bytes + bytes_per_row * problem.batch.tokens * problem.heads) /
                           (900.0 * target.device->memory_gb_per_s);
  const double longest = std::max({blocks_us, l2_us, memory_us});
  return kLaunchUs + longest + 0.2 * (blocks_us + l2_us + memory_us - longest);
}

double estimate_us(const LoraProblem& problem, const ShrinkLayout& layout, const Target& target) {
  const Block block = block_of(layout);
  const Forecast work(problem, block);
  const double stages = ceil_div(layout.k_each(), layout.depth);
  const double fragments = std::ceil(work.rows / 8) * std::ceil(work.columns / 16);
  const double steps = layout.k_each() / static_cast<double>(ShrinkLayout::kRound);
  const double serial_us = kItemUs + kRoundTripUs * std::max(1.0, stages / ShrinkLayout::kStages) +
                           0.08 * stages + steps * (0.015 + 0.004 * fragments) + 0.02 * fragments +
                           (layout.split > 1 ? kClusterUs : 0);
  return estimate_us(problem, block, target, serial_us,
                     2.0 * problem.depth * (work.rows + work.columns), 2.0 * problem.depth);
}

double estimate_us(const LoraProblem& problem, const ExpandLayout& layout, const Target& target) {
  const Block block = block_of(layout);
  const Forecast work(problem, block);
  const double turns = std::ceil(std::ceil(work.rows / ExpandLayout::kWarpRows) *
                                 std::ceil(work.columns / ExpandLayout::kWarpColumns) / kWarps);
  const double serial_us =
      kItemUs + kRoundTripUs + turns * (0.1 + 0.05 * ceil_div(problem.depth, kStep));
  const double item_bytes =
      2.0 * problem.depth * (work.rows + work.columns) + 4 * work.rows * work.columns;
  return estimate_us(problem, block, target, serial_us, item_bytes, 4.0 * problem.columns);
}

const char* refuse_extents(const LoraProblem& problem) {
  const bool fits = int64_t{problem.columns} * problem.heads <= kMaxExtentOfWeights &&
                    problem.depth <= kMaxExtentOfWeights;
  return fits ? nullptr : "it takes weights of at most 2^24 rows and columns";
}

// Only the split changes an element's bits, so in batch-invariant mode it follows K alone.
bool allows_split(const LoraProblem& problem, const Target& target, int split) {
  if (!target.options.batch_invariant) return split == 1 || problem.depth >= 128 * split;
  const bool can_split = target.device->clusters[3] > 0 && target.sms() >= 4;
  return split == (can_split && problem.depth >= 2048 ? 4 : 1);
}

const char* configure_shrink(const LoraProblem& problem, const Target& target,
                             std::vector<Config>& configs) {
  if (const char* refusal = refuse_extents(problem)) return refusal;
  for (const auto& [rows, columns, blocks_per_sm] : kShrinkVariants) {
    for (const int split : {1, 2, 4, 8}) {
      for (const int depth : {64, 128, 256, 512}) {
        const ShrinkLayout layout{rows, columns, depth, split, problem.depth};
        const bool useful = depth == ShrinkLayout::kRound || depth / 2 < layout.k_each();
        if (useful && allows_split(problem, target, split) &&
            resident_teams(block_of(layout), target) > 0) {
          configs.push_back({{rows, columns, depth, split}, estimate_us(problem, layout, target)});
        }
      }
    }
  }
  return nullptr;
}

const char* configure_expand(const LoraProblem& problem, const Target& target,
                             std::vector<Config>& configs) {
  if (const char* refusal = refuse_extents(problem)) return refusal;
  constexpr const char* kTooDeep = "a tile of this rank does not fit in shared memory";
  if (problem.depth > target.device->shared_bytes_per_block) return kTooDeep;
  for (const int rows : {16, 32, 64, kMaxTileRows}) {
    for (const int columns : {64, 128, 256, 512}) {
      const ExpandLayout layout{rows, columns, problem.depth};
      const bool useful = columns == ExpandLayout::kWarpColumns || columns / 2 < problem.columns;
      if (useful && resident_teams(block_of(layout), target) > 0) {
        configs.push_back({{rows, columns}, estimate_us(problem, layout, target)});
      }
    }
  }
  return configs.empty() ? kTooDeep : nullptr;
}

const char* configure_lookup(const LoraProblem& problem, const Target& /*target*/,
                             std::vector<Config>& configs) {
  if (const char* refusal = refuse_extents(problem)) return refusal;
  configs.emplace_back();
  return nullptr;
}

}  // namespace

int variant_of(const ShrinkLayout& layout) {
  const auto* const found = std::ranges::find_if(kShrinkVariants, [&](const ShrinkVariant& each) {
    return each.rows == layout.rows && each.columns == layout.columns;
  });
  return static_cast<int>(found - kShrinkVariants.begin());
}

ShrinkLayout shrink_layout(const LoraProblem& problem, const Config& config) {
  return {config.values[0], config.values[1], config.values[2], config.values[3], problem.depth};
}

ExpandLayout expand_layout(const LoraProblem& problem, const Config& config) {
  return {config.values[0], config.values[1], problem.depth};
}

Schedule shrink_schedule(const LoraProblem& problem, const ShrinkLayout& layout,
                         const Target& target) {
  return schedule_of(problem, block_of(layout), target);
}

Schedule expand_schedule(const LoraProblem& problem, const ExpandLayout& layout,
                         const Target& target) {
  return schedule_of(problem, block_of(layout), target);
}

Schedule lookup_schedule(const LoraProblem& problem, const Target& target) {
  return schedule_of(problem, {kLookupRows, kLookupColumns, 0, kLookupBlocksPerSm}, target);
}

}  // namespace lora

std::vector<Kernel<LoraProblem>> lora_kernels() {
  const auto describe = [](const char* operation, std::vector<const char*> parameters) {
    return KernelInfo{.name = std::string("portable_") + operation,
                      .operation = operation,
                      .formats = "bf16 or fp16",
                      .tags = "portable",
                      .min_capability = 80,
                      .max_capability = kAnyLaterCapability,
                      .parameters = std::move(parameters)};
  };
  std::vector<Kernel<LoraProblem>> kernels{
      {describe(kLoraShrink, {"rows", "columns", "depth", "split"}), lora::configure_shrink, {}},
      {describe(kLoraExpand, {"rows", "columns"}), lora::configure_expand, {}},
      {describe(kLoraLookup, {}), lora::configure_lookup, {}},
  };
#ifdef NG_WITH_CUDA
  kernels[0].launch = lora::shrink;
  kernels[1].launch = lora::expand;
  kernels[2].launch = lora::lookup;
#endif
  return kernels;
}

}  // namespace ng::portable
