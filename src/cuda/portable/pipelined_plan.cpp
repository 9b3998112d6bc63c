#include "cuda/portable/pipelined_plan.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/grouping.hpp"
#include "cuda/common/decode/groups.hpp"
#include "cuda/portable/tile_order.hpp"

namespace ng::portable {
namespace {

constexpr int kMinPartDepth = 256;
constexpr size_t kScratchAlignment = 256;

Recipe recipe_of(const GemmProblem& problem, Form form) {
  const bool bf16 = problem.x.codes.dtype == NG_BFLOAT16;
  switch (problem.w.format.bits()) {
    case 4:
      if (problem.x.format.bits() == 8) return Recipe::kBlocksByE4m3;
      if (problem.w.format != formats::kNvfp4)
        return bf16 ? Recipe::kBlocksAsBf16 : Recipe::kBlocksAsF16;
      return bf16 ? Recipe::kNvfp4AsBf16 : Recipe::kNvfp4AsF16;
    case 8:
      return form == Form::kSm89 ? Recipe::kE4m3 : Recipe::kE4m3AsF16;
    default:
      return bf16 ? Recipe::kBf16 : Recipe::kF16;
  }
}

const char* refusal(const GemmProblem& problem) {
  if (problem.k == 0) return "K is 0";
  if (!has_aligned_rows(problem.x.codes, 16)) {
    return "layout: the rows of x must be contiguous, and start at multiples of 16 bytes";
  }
  if (!has_aligned_rows(problem.w.codes, 16)) {
    return "layout: the rows of w must be contiguous, and start at multiples of 16 bytes";
  }
  if (variant_of({}, recipe_of(problem, Form::kSm80)).blocks()) {
    if (problem.x.scales.dtype == NG_INT32) return "layout: the scales of x must be FP32";
    if (const char* reason = decode::groups_refusal(problem.w, problem.k)) return reason;
  }
  if (problem.w.format == formats::kNvfp4 && !has_aligned_rows(problem.w.scales, 4)) {
    return "layout: w_scale and each of its rows must start at a multiple of 4 bytes";
  }
  if (std::max(problem.x.scales.col_stride, problem.w.scales.col_stride) > INT32_MAX / 4) {
    return "layout: the scales of a row must be less than 2 GiB apart";
  }
  return nullptr;
}

int64_t tile_count(const GemmProblem& problem, const Variant& variant) {
  return expected_token_tiles(problem, variant.tokens) * ceil_div(problem.n, variant.rows);
}

// Of one scheduler, for an mma.sync of 16x8x16 with FP32 sums or its FP8 twin of twice the depth.
double mma_cycles(const Variant& variant, int capability) {
  // These GPUs run the FP8 instruction as conversions, two FP16 ones and additions.
  if (capability >= 90 && capability < 120) return variant.recipe == Recipe::kE4m3 ? 16 : 6;
  return capability == 80 ? 8 : 12;
}

// What differs between the two loops. These and the other constants are fitted to an H200.
struct LoopCosts {
  double control;  // The instructions of a stage that neither widen nor multiply.
  // A scheduler takes this many times a warp's work for each of its warps, but at least `alone`.
  double busy;
  double alone;
  double job_cycles;
};
constexpr LoopCosts kStreamCosts{115, 1.75, 2.6, 1290};
constexpr LoopCosts kTileCosts{79, 1.38, 2.07, 2210};

// Of one scheduler, for a warp's stage. Other instructions do not hide behind the mmas. `ragged` is
// the share of the tiles that lack rows.
double stage_cycles(const Variant& variant, const LoopCosts& costs, int tokens, double ragged,
                    int capability) {
  const double products = variant.warp_rows() * tokens * variant.depth() / (16.0 * 8 * 16);
  double others = costs.control + 0.95 * products;
  // A tile that lacks tokens or rows takes the loader's longer way.
  if (!variant.streams()) others += 150 * (tokens < variant.tokens ? 1 : ragged);
  if (variant.widens()) {
    others += variant.warp_rows() * (variant.w_bits() == 4 ? 12 : 8);
    if (variant.blocks()) others += 2 * products;
    if (variant.x_bits() == 8) others += 8 * tokens;
  }
  const double mmas = variant.recipe == Recipe::kE4m3 ? products / 2 : products;
  return mmas * mma_cycles(variant, capability) + 0.8 * others;
}

// What the busiest SM has to do. All of a balanced block's work counts as one job.
struct Load {
  int64_t jobs;
  int64_t stages;  // Of each job, as are the next two.
  int64_t tiles = 1;
  int transfers = 0;  // Of a tile's sums, to or from another block.
  double ragged = 0;
};

Load load_of(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  const Variant variant = variant_at(tuning.variant);
  const int stages = part_depth(problem, tuning) / variant.depth();
  if (!tuning.balanced) {
    return {ceil_div(tile_count(problem, variant) * tuning.split, target.sms()), stages};
  }
  const Shares shares = shares_of(problem, tuning, target);
  const int64_t tiles = shares.whole_waves() + ceil_div(shares.share(), stages);
  // The tiles at the edge of N are neighbours, so they fill some block's whole share. They are only
  // faster if their idle warps leave each of the four schedulers less to do.
  const int64_t edge = problem.n % variant.rows;
  const bool slower = ceil_div(edge, 4 * kWarpRows) == ceil_div(variant.rows, 4 * kWarpRows);
  const double shared = shares.whole_waves() == 0 ? 1 : 1 / static_cast<double>(tiles);
  return {.jobs = balanced_blocks(tuning, target) / target.sms(),
          .stages = shares.whole_waves() * stages + shares.share(),
          .tiles = tiles,
          .transfers = 1 + ceil_div(stages, shares.share()),
          .ragged = slower ? shared : 0};
}

// The busiest SM is bound by its schedulers, its path from L2 or the loads that it keeps in flight,
// unless all are bound by the memory.
double estimate_us(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  constexpr double kLaunchUs = 1.35;
  constexpr double kCrowdedUs = 0.25;  // Where the next kernel cannot start beside this one.
  constexpr double kLoadLatencyUs = 0.65;
  constexpr double kL2BytesPerCycle = 52;
  constexpr double kStoreCycles = 0.065;  // For each element of a tile.
  constexpr double kTransferCycles = 0.12;
  constexpr double kWayCycles = 5;
  constexpr double kWidenUs = 2.7;
  constexpr double kAddPartsUs = 1.5;
  const Variant variant = variant_at(tuning.variant);
  const LoopCosts& costs = variant.streams() ? kStreamCosts : kTileCosts;
  const DeviceInfo& device = *target.device;
  const double bytes_per_us = 0.82e3 * device.memory_gb_per_s;
  const auto real = [](int64_t value) { return static_cast<double>(value); };

  const int resident = resident_blocks(tuning, device);
  const Load load = load_of(problem, tuning, target);
  const int64_t jobs = load.jobs;
  const int64_t together = target.limits_sms() ? 1 : std::min<int64_t>(jobs, resident);
  const double rounds = real(ceil_div(jobs, together));
  const double depth = real(load.stages) * variant.depth();
  const double turns = real(ceil_div(load.stages, tuning.ways));
  const auto tokens = static_cast<int>(std::min<int64_t>(expected_rows(problem), variant.tokens));

  const auto slowdown = [&](int64_t blocks) {
    const double warps = real(ceil_div(blocks * block_warps(tuning), 4));
    return blocks == 0 ? 0 : std::max(warps * costs.busy, costs.alone);
  };
  const double multiply_cycles =
      (real(jobs / together) * slowdown(together) + slowdown(jobs % together)) * turns *
      stage_cycles(variant, costs, std::min(round_up(tokens, 16), variant.tokens), load.ragged,
                   device.capability);
  const double load_cycles = real(jobs) * depth / 8 / kL2BytesPerCycle *
                             (variant.rows * variant.w_bits() + tokens * variant.x_bits());
  const int in_flight = variant.streams() ? tuning.stages : tuning.stages - 1;
  const double weight_bytes =
      real(expected_groups(problem) * problem.n) * real(problem.k * variant.w_bits()) / 8;

  // The bounds overlap imperfectly, which also ranks configurations that share the greatest.
  double cubes = 0;
  for (const double us :
       {multiply_cycles / device.clock_mhz, load_cycles / device.clock_mhz,
        rounds * turns / in_flight * kLoadLatencyUs, weight_bytes / bytes_per_us}) {
    cubes += us * us * us;
  }
  const double element_cycles = kStoreCycles * real(load.tiles) * (tuning.split > 1 ? 2 : 1) +
                                kTransferCycles * load.transfers;
  const double job_cycles =
      rounds * (real(load.tiles) * costs.job_cycles + kWayCycles * tuning.ways) +
      real(jobs) * tokens * variant.rows * element_cycles;
  double us = kLaunchUs + std::cbrt(cubes) + job_cycles / device.clock_mhz;
  if (2 * together > resident) us += kCrowdedUs;

  const double all_tokens = real(expected_groups(problem) * expected_rows(problem));
  if (widens_x_first(problem, variant)) {
    us += kWidenUs + all_tokens * real(3 * problem.k) / bytes_per_us;
  } else if (tuning.balanced) {
    us += kLaunchUs;
  }
  if (tuning.split > 1) {
    us += kAddPartsUs + all_tokens * real(problem.n * 4 * tuning.split) / bytes_per_us;
  }
  return us;
}

bool is_worth_splitting(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  const Variant variant = variant_at(tuning.variant);
  const int depth = part_depth(problem, tuning);
  const int blocks_per_sm = std::min(2, variant.warps_per_sm / variant.team_warps());
  return depth >= kMinPartDepth && ceil_div(problem.k, depth) == tuning.split &&
         tile_count(problem, variant) * (tuning.split - 1) < int64_t{target.sms()} * blocks_per_sm;
}

// One block adds up a tile's pieces in turn, so there must be few.
bool is_worth_balancing(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  constexpr int kMostBlocksForTile = 3;
  const Variant variant = variant_at(tuning.variant);
  const int64_t tiles = tile_count(problem, variant);
  const int64_t stages = ceil_div(problem.k, variant.depth());
  const int blocks = balanced_blocks(tuning, target);
  return blocks <= kMostBlocksForTile * tiles && 2 * blocks * stages <= INT32_MAX &&
         ceil_div(tiles * stages, blocks) < ceil_div(tiles, blocks) * stages;
}

// The tile's tokens and rows in the product as it was given.
std::pair<int, int> tile_of(const Variant& variant) {
  if (variant.swapped) return {variant.rows, variant.tokens};
  return {variant.tokens, variant.rows};
}

// The copy of w must be no larger than that of x would be. Nothing promises that an mma gives the
// same bits with its operands swapped.
bool may_swap(const GemmProblem& problem, Form form, const Target& target) {
  return form == Form::kSm80 && problem.w.format.scales_spans() && !has_any_scales(problem) &&
         problem.n <= problem.m && !problem.grouping.present() && !target.options.batch_invariant;
}

// For each number of ways, the ring that should be fastest among those that fit.
void add_rings(const GemmProblem& problem, Tuning tuning, const Target& target,
               std::vector<Config>& configs) {
  const Variant variant = variant_at(tuning.variant);
  const int steps = part_depth(problem, tuning) / variant.depth();
  // Where one warp has all of K, every tile adds the same products in the same order.
  const bool shares_k = variant.streams() && !target.options.batch_invariant;
  const int most_ways = shares_k ? std::min(steps, variant.warps_per_sm) : 1;
  const auto [tokens, rows] = tile_of(variant);
  const int least = variant.streams() ? 1 : 2;
  for (tuning.ways = 1; tuning.ways <= most_ways; tuning.ways *= 2) {
    const int useful = std::min(kMaxStages, ceil_div(steps, tuning.ways) + least - 1);
    std::optional<Config> best;
    for (tuning.stages = least; tuning.stages <= useful; ++tuning.stages) {
      const int bytes = variant.shared_bytes(tuning.stages, tuning.ways);
      if (bytes > target.device->shared_bytes_per_block) break;
      if (tuning.balanced && !is_worth_balancing(problem, tuning, target)) continue;
      const double us = estimate_us(problem, tuning, target);
      if (best && best->estimated_us <= us) continue;
      best = {.values = {tokens, rows, tuning.split, tuning.stages, tuning.ways, tuning.balanced},
              .estimated_us = us,
              .scratch_bytes = scratch_layout(problem, tuning, target).total,
              .tile_tokens = tokens};
    }
    if (best) configs.push_back(*best);
  }
}

}  // namespace

Tuning tuning_of(const GemmProblem& problem, Form form, const Config& config) {
  const auto [tokens, rows, split, stages, ways, balanced] = config.values;
  const std::pair<int, int> tile(tokens, rows);
  const Recipe recipe = recipe_of(problem, form);
  const auto* found = std::ranges::find_if(kVariants, [&](const Variant& variant) {
    return variant.recipe == recipe && tile_of(variant) == tile;
  });
  return {static_cast<int>(found - kVariants.begin()), split, stages, ways, balanced != 0};
}

const char* configure_pipelined(const GemmProblem& problem, Form form, const Target& target,
                                std::vector<Config>& configs) {
  if (const char* reason = refusal(problem)) return reason;
  const auto add_variant = [&](int index) {
    const Variant variant = variant_at(index);
    const GemmProblem seen = oriented(problem, variant);
    add_rings(seen, {.variant = index}, target, configs);
    // Only the device knows a grouped product's tiles.
    if (target.options.batch_invariant || problem.grouping.present()) return;
    if (!variant.streams()) add_rings(seen, {.variant = index, .balanced = true}, target, configs);
    for (const int split : {2, 3, 4, 7, 14}) {
      const Tuning tuning{.variant = index, .split = split};
      if (!variant.swapped && is_worth_splitting(problem, tuning, target)) {
        add_rings(problem, tuning, target, configs);
      }
    }
  };
  for (int index = 0; index < kSwappedVariant; ++index) {
    if (variant_at(index).recipe == recipe_of(problem, form)) add_variant(index);
  }
  if (may_swap(problem, form, target)) add_variant(kSwappedVariant);
  return nullptr;
}

bool has_any_scales(const GemmProblem& problem) {
  return problem.w.format.scales_spans() &&
         (problem.w.format.scale_rows == 1 || problem.w.k_offset != 0 ||
          problem.x.scales.dtype != NG_FLOAT32 || problem.w.scales.dtype != NG_FLOAT32);
}

GemmProblem oriented(const GemmProblem& problem, const Variant& variant) {
  return variant.swapped ? with_roles_swapped(problem) : problem;
}

int part_depth(const GemmProblem& problem, const Tuning& tuning) {
  return static_cast<int>(
      round_up(ceil_div(problem.k, tuning.split), variant_at(tuning.variant).depth()));
}

int resident_blocks(const Tuning& tuning, const DeviceInfo& device) {
  const Variant variant = variant_at(tuning.variant);
  const int bytes = variant.shared_bytes(tuning.stages, tuning.ways) + kReservedSharedBytes;
  return std::min(variant.warps_per_sm / block_warps(tuning), device.shared_bytes_per_sm / bytes);
}

int balanced_blocks(const Tuning& tuning, const Target& target) {
  return target.sms() * (target.limits_sms() ? 1 : resident_blocks(tuning, *target.device));
}

Shares shares_of(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  if (!tuning.balanced) return {};
  const Variant variant = variant_at(tuning.variant);
  return {tile_count(problem, variant), static_cast<int>(ceil_div(problem.k, variant.depth())),
          balanced_blocks(tuning, target)};
}

ScratchLayout scratch_layout(const GemmProblem& problem, const Tuning& tuning,
                             const Target& target) {
  const Variant variant = variant_at(tuning.variant);
  const size_t blocks = tuning.balanced ? balanced_blocks(tuning, target) : 0;
  ScratchLayout layout;
  layout.wide_x = round_up(tile_list_bytes(problem, variant.tokens), kScratchAlignment);
  layout.flags = layout.wide_x;
  if (widens_x_first(problem, variant)) {
    layout.flags += sizeof(uint16_t) * x_matrices(problem) * problem.m * wide_x_pitch(problem);
  }
  layout.parts =
      layout.flags + round_up(sizeof(uint32_t) * blocks * variant.team_warps(), kScratchAlignment);
  layout.total = layout.parts + sizeof(float) * blocks * variant.tokens * variant.rows;
  if (tuning.split > 1) {
    layout.total += sizeof(float) * tuning.split * problem.m * part_pitch(problem);
  }
  return layout;
}

}  // namespace ng::portable
