#include "cuda/lora/kernels.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>
#include <utility>

namespace ng::portable {
namespace lora {
namespace {

constexpr int kMaxExtentOfWeights = 1 << 24;

// The model's figures are in microseconds and bytes. They are fitted to rank configurations on an
// H200, with each kernel following the other.
constexpr double kLaunchUs = 1;

// What the blocks of a kernel share.
struct Contention {
  double sm_bytes_per_us;
  double l2_bytes_per_sm_us;
  double exposed;     // The share of the lesser limits that does not overlap with the greatest.
  double full_sm_us;  // Blocks that fill shared memory keep the next grid from starting early.
  double block_us;    // For each block of an SM, even one that finds no work.
};

constexpr Contention kShrinkContention{110e3, 55e3, 0.3, 0.13, 0.19};
constexpr Contention kExpandContention{90e3, 54e3, 0.28, 0.023, 0.18};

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
  return {layout.rows, layout.columns, layout.bytes(), layout.blocks_per_sm, layout.split};
}

Block block_of(const ExpandLayout& layout) {
  return {layout.rows, layout.columns, layout.bytes(), ExpandLayout::kBlocksPerSm};
}

int items_per_tile(const LoraProblem& problem, const Block& block) {
  return ceil_div(problem.columns, block.columns) * (problem.heads / folded_heads(problem));
}

int footprint(const Block& block) {
  return block.shared_bytes + kWalkerBytes + kReservedSharedBytes;
}

// The blocks or clusters that put one block on each SM that they can use.
int teams_across(const Block& block, const Target& target) {
  const DeviceInfo& device = *target.device;
  const int teams = block.split == 1 ? device.sm_count : device.clusters[block.split - 1];
  return std::min(teams, target.sms() / block.split);
}

// Those that run at once; 0 if none can.
int resident_teams(const Block& block, const Target& target) {
  const DeviceInfo& device = *target.device;
  if (block.shared_bytes + kWalkerBytes > device.shared_bytes_per_block) return 0;
  const int most = target.limits_sms() ? 1 : block.most_per_sm;
  return std::clamp(device.shared_bytes_per_sm / footprint(block), 1, most) *
         teams_across(block, target);
}

// No more than the segments could have work for.
int launched_teams(const LoraProblem& problem, const Block& block, const Target& target) {
  const LoraBatch& batch = problem.batch;
  const int runs = std::min(batch.segments, batch.tokens);
  const int64_t most_tiles = runs + (batch.tokens * folded_heads(problem) - runs) / block.rows;
  return static_cast<int>(std::min<int64_t>(most_tiles * items_per_tile(problem, block),
                                            resident_teams(block, target)));
}

Schedule schedule_of(const LoraProblem& problem, const Block& block, const Target& target) {
  const LoraBatch& batch = problem.batch;
  const auto probe = [&](const Indices& indices, int count) {
    return indices.present ? Probe{indices.data, indices.stride_bytes, count - 1, indices.wide}
                           : Probe{batch.ranks.data, 0, 0, false};
  };
  return {.rows_shift = std::countr_zero(static_cast<unsigned>(block.rows)),
          .folded_heads = Divisor(folded_heads(problem)),
          .strips = Divisor(ceil_div(problem.columns, block.columns)),
          .items_per_tile = Divisor(items_per_tile(problem, block)),
          .teams = launched_teams(problem, block, target),
          .slice_columns = problem.columns / problem.slices,
          .starts = probe(batch.starts, batch.segments),
          .ends = probe(batch.ends, batch.segments),
          .slots = probe(batch.slots, batch.segments),
          .ranks = probe(batch.ranks, batch.pool_slots),
          .permutation = probe(batch.permutation, batch.tokens),
          .offsets = probe(problem.offsets, problem.slices + 1)};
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
                   const Contention& contention, double serial_us, double item_bytes,
                   double bytes_per_row) {
  const Forecast work(problem, block);
  const double resident = resident_teams(block, target);
  const double across = teams_across(block, target);
  const double sharing = std::ceil(std::min(work.items, resident) / across);
  const double transfer_us = item_bytes / block.split / contention.sm_bytes_per_us;
  const double blocks_us = std::ceil(work.items / resident) * (serial_us + sharing * transfer_us);
  const double l2_us = work.items * item_bytes / (contention.l2_bytes_per_sm_us * target.sms());
  const double weight_bytes = 2.0 * problem.columns * problem.depth *
                              (problem.head_stride == 0 ? 1 : problem.heads) *
                              std::min<double>(work.runs, problem.batch.pool_slots);
  const double memory_us = (weight_bytes + bytes_per_row * problem.batch.tokens * problem.heads) /
                           (900.0 * target.device->memory_gb_per_s);
  const double longest = std::max({blocks_us, l2_us, memory_us});
  const double filled = sharing * footprint(block) / target.device->shared_bytes_per_sm;
  return kLaunchUs + longest + contention.exposed * (blocks_us + l2_us + memory_us - longest) +
         contention.full_sm_us * filled +
         contention.block_us * launched_teams(problem, block, target) / across;
}

double estimate_us(const LoraProblem& problem, const ShrinkLayout& layout, const Target& target) {
  const Block block = block_of(layout);
  const Forecast work(problem, block);
  const double stages = ceil_div(layout.k_each(), layout.depth);
  const double steps = layout.k_each() / static_cast<double>(ShrinkLayout::kRound);
  const double fragments = layout.rows * layout.columns / 128.0;
  const double used_fragments = std::ceil(work.rows / 8) * std::ceil(work.columns / 16);
  const double copies = std::ceil(work.rows / 16) + std::ceil(work.columns / 16);  // Per thread.
  const double waits_us = 0.3 * std::max(1.0, (stages - 1) / (layout.stages - 1));
  const double loop_us = stages * 0.042 + steps * (0.0037 * copies + 0.0013 * fragments);
  const double exchange_us = layout.split > 1 ? 0.079 + 0.015 * used_fragments : 0;
  const double ends_us = 1.1 + 0.05 * fragments + exchange_us;
  return estimate_us(problem, block, target, kShrinkContention, waits_us + loop_us + ends_us,
                     2.0 * problem.depth * (work.rows + work.columns), 2.0 * problem.depth);
}

double estimate_us(const LoraProblem& problem, const ExpandLayout& layout, const Target& target) {
  const Block block = block_of(layout);
  const Forecast work(problem, block);
  const double turns = std::ceil(std::ceil(work.rows / ExpandLayout::kWarpRows) *
                                 std::ceil(work.columns / ExpandLayout::kWarpColumns) / kWarps);
  const double serial_us = 0.82 + turns * (0.32 + 0.043 * ceil_div(problem.depth, kStep));
  const double item_bytes =
      2.0 * problem.depth * (work.rows + work.columns) + 4 * work.rows * work.columns;
  return estimate_us(problem, block, target, kExpandContention, serial_us, item_bytes,
                     4.0 * problem.columns);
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
  for (const ShrinkVariant& variant : kShrinkVariants) {
    if (variant.in_chunks != problem.reads_chunks()) continue;
    for (const int split : {1, 2, 4, 8}) {
      const ShrinkLayout layout{variant, split, problem.depth};
      if (allows_split(problem, target, split) && resident_teams(block_of(layout), target) > 0) {
        configs.push_back({{variant.rows, variant.columns, variant.depth, split},
                           estimate_us(problem, layout, target)});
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
  for (const int rows : {8, 16, 32, 64, kMaxTileRows}) {
    for (const int columns : {64, 128, 256, 512, 1024}) {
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

int variant_of(const LoraProblem& problem, const Config& config) {
  const auto* const found = std::ranges::find_if(kShrinkVariants, [&](const ShrinkVariant& each) {
    return each.rows == config.values[0] && each.columns == config.values[1] &&
           each.depth == config.values[2] && each.in_chunks == problem.reads_chunks();
  });
  return static_cast<int>(found - kShrinkVariants.begin());
}

Schedule shrink_schedule(const LoraProblem& problem, const ShrinkLayout& layout,
                         const Target& target) {
  return schedule_of(problem, block_of(layout), target);
}

Schedule expand_schedule(const LoraProblem& problem, const ExpandLayout& layout,
                         const Target& target) {
  return schedule_of(problem, block_of(layout), target);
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
