#include "cuda/portable/pipelined_plan.hpp"

#include <algorithm>

#include "core/grouping.hpp"
#include "cuda/portable/tile_order.hpp"

namespace ng::portable {
namespace {

constexpr int kReservedSharedBytes = 1024;  // For each block, by the system.
constexpr int kMinPartDepth = 256;
constexpr size_t kScratchAlignment = 256;

Recipe recipe_of(const GemmProblem& problem, Form form) {
  const bool bf16 = problem.x.dtype == NG_BFLOAT16;
  switch (element_bits(problem.w)) {
    case 4:
      return bf16 ? Recipe::kNvfp4AsBf16 : Recipe::kNvfp4AsF16;
    case 8:
      return form == Form::kSm89 ? Recipe::kE4m3 : Recipe::kE4m3AsF16;
    default:
      return bf16 ? Recipe::kBf16 : Recipe::kF16;
  }
}

bool has_aligned_rows(const Matrix& matrix, int bytes) {
  const int elements = bytes / element_bytes(matrix.dtype);
  return matrix.col_stride == 1 && matrix.row_stride % elements == 0 &&
         matrix.group_stride % elements == 0 && is_aligned(matrix.data, bytes);
}

const char* refusal(const GemmProblem& problem, Form form) {
  if (form == Form::kSm89 && element_bits(problem.w) != 8) return "it is for FP8 operands";
  if (problem.k == 0) return "K is 0";
  if (!has_aligned_rows(problem.x, 16)) {
    return "layout: the rows of x must be contiguous, and start at multiples of 16 bytes";
  }
  if (!has_aligned_rows(problem.w, 16)) {
    return "layout: the rows of w must be contiguous, and start at multiples of 16 bytes";
  }
  if (problem.scaling == Scaling::kNvfp4 && !has_aligned_rows(problem.w_scale, 4)) {
    return "layout: w_scale and each of its rows must start at a multiple of 4 bytes";
  }
  if (std::max(problem.x_scale.col_stride, problem.w_scale.col_stride) > INT32_MAX / 4) {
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
  if (capability >= 90 && capability < 120) return variant.recipe == Recipe::kE4m3 ? 12 : 3.3;
  return capability == 80 ? 8 : 12;
}

// Of one scheduler, for a warp's slab.
double slab_cycles(const Variant& variant, int tokens, int capability) {
  const double sums = kWarpRows * tokens / 32.0;
  const double products = variant.recipe == Recipe::kE4m3 ? sums / 2 : sums;
  double instructions = 40 + 110.0 / variant.warp_slabs() + products + 1.6 * sums;
  if (variant.widens()) {
    instructions += kWarpRows * (variant.nvfp4() ? 6.5 : 4);
    if (variant.x_bits() == 8) instructions += 4 * tokens;
  }
  const double tensor = products * mma_cycles(variant, capability);
  return std::max(instructions, tensor) + 0.2 * std::min(instructions, tensor);
}

// The busiest SM is bound by its schedulers, its path from L2 or the loads that it keeps in flight,
// unless all are bound by the memory.
double estimate_us(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  constexpr double kLaunchUs = 1.5;
  constexpr double kLoadLatencyUs = 0.8;
  constexpr double kL2BytesPerCycle = 32;
  constexpr double kStoreCycles = 0.1;  // For each element of a tile.
  const Variant variant = variant_at(tuning.variant);
  const DeviceInfo& device = *target.device;
  const double bytes_per_us = 0.88e3 * device.memory_gb_per_s;
  const auto real = [](int64_t value) { return static_cast<double>(value); };

  const int64_t blocks = ceil_div(tile_count(problem, variant) * tuning.split, target.sms());
  const int64_t together =
      target.limits_sms() ? 1 : std::min<int64_t>(blocks, resident_blocks(tuning, device));
  const double rounds = real(ceil_div(blocks, together));
  const int depth = part_depth(problem, tuning);
  const auto tokens = static_cast<int>(std::min<int64_t>(expected_rows(problem), variant.tokens));

  const double warp_slabs = real(blocks * variant.warps) * real(depth / kSlab) / variant.ways();
  const double warps_per_scheduler = real(together * variant.warps) / 4;
  const double multiply_cycles =
      warp_slabs / 4 * (1 + 0.6 / warps_per_scheduler) *
      slab_cycles(variant, round_up(tokens, variant.token_group), device.capability);
  const double load_cycles = real(blocks) * depth / 8 / kL2BytesPerCycle *
                             (variant.rows * variant.w_bits() + tokens * variant.x_bits());
  const double store_cycles = real(blocks) * tokens * variant.rows * kStoreCycles;
  const double latency_us =
      rounds * kLoadLatencyUs * depth / (variant.depth() * (tuning.stages - 1));
  const double memory_us = real(expected_groups(problem) * problem.n) *
                           real(problem.k * variant.w_bits()) / 8 / bytes_per_us;
  const double bounds[] = {multiply_cycles / device.clock_mhz, load_cycles / device.clock_mhz,
                           latency_us, memory_us};

  // The bounds overlap imperfectly, which also ranks configurations that share the greatest.
  double us = kLaunchUs + rounds * kLoadLatencyUs + store_cycles / device.clock_mhz +
              0.9 * std::ranges::max(bounds);
  for (const double bound : bounds) us += 0.1 * bound;
  const double all_tokens = real(expected_groups(problem) * expected_rows(problem));
  if (widens_x_first(problem, variant)) {
    us += kLaunchUs + all_tokens * real(3 * problem.k) / bytes_per_us;
  }
  if (tuning.split > 1) {
    us += kLaunchUs + all_tokens * real(problem.n * 8 * tuning.split) / bytes_per_us;
  }
  return us;
}

bool is_worth_splitting(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  const Variant variant = variant_at(tuning.variant);
  const int depth = part_depth(problem, tuning);
  return !target.options.batch_invariant && !problem.grouping.present() && depth >= kMinPartDepth &&
         ceil_div(problem.k, depth) == tuning.split &&
         tile_count(problem, variant) * (tuning.split - 1) <
             int64_t{target.sms()} * variant.blocks_per_sm;
}

// For each number of blocks on an SM, the deepest ring that fits and that the part can fill.
void add_rings(const GemmProblem& problem, Tuning tuning, const Target& target,
               std::vector<Config>& configs) {
  const Variant variant = variant_at(tuning.variant);
  const DeviceInfo& device = *target.device;
  const int useful = std::min(kMaxStages, part_depth(problem, tuning) / variant.depth() + 1);
  tuning.stages = 0;
  for (int blocks = 1; blocks <= variant.blocks_per_sm; ++blocks) {
    const int room = std::min(device.shared_bytes_per_block,
                              device.shared_bytes_per_sm / blocks - kReservedSharedBytes);
    const int stages = std::min(useful, (room - kHeaderBytes) / variant.stage_bytes());
    if (stages < 2 || stages == tuning.stages || variant.shared_bytes(stages) > room) continue;
    tuning.stages = stages;
    configs.push_back({.values = {variant.tokens, variant.rows, tuning.split, stages},
                       .estimated_us = estimate_us(problem, tuning, target),
                       .scratch_bytes = scratch_layout(problem, tuning).total,
                       .tile_tokens = variant.tokens});
  }
}

}  // namespace

Tuning tuning_of(const GemmProblem& problem, Form form, const Config& config) {
  const auto shape = std::ranges::find_if(kShapes, [&](const TileShape& each) {
    return each.tokens == config.values[0] && each.rows == config.values[1];
  });
  return {static_cast<int>(shape - kShapes.begin()) * kRecipeCount +
              static_cast<int>(recipe_of(problem, form)),
          config.values[2], config.values[3]};
}

const char* configure_pipelined(const GemmProblem& problem, Form form, const Target& target,
                                std::vector<Config>& configs) {
  if (const char* reason = refusal(problem, form)) return reason;
  for (auto index = static_cast<int>(recipe_of(problem, form)); index < kVariantCount;
       index += kRecipeCount) {
    // Where one warp has all of K, every tile adds the same slabs in the same order.
    if (target.options.batch_invariant && variant_at(index).ways() > 1) continue;
    for (const int split : {1, 2, 3, 4, 7, 14}) {
      const Tuning tuning{.variant = index, .split = split};
      if (split == 1 || is_worth_splitting(problem, tuning, target)) {
        add_rings(problem, tuning, target, configs);
      }
    }
  }
  return nullptr;
}

int part_depth(const GemmProblem& problem, const Tuning& tuning) {
  return static_cast<int>(
      round_up(ceil_div(problem.k, tuning.split), variant_at(tuning.variant).depth()));
}

int resident_blocks(const Tuning& tuning, const DeviceInfo& device) {
  const Variant variant = variant_at(tuning.variant);
  return std::min(
      variant.blocks_per_sm,
      device.shared_bytes_per_sm / (variant.shared_bytes(tuning.stages) + kReservedSharedBytes));
}

ScratchLayout scratch_layout(const GemmProblem& problem, const Tuning& tuning) {
  const Variant variant = variant_at(tuning.variant);
  ScratchLayout layout;
  layout.wide_x = round_up(tile_list_bytes(problem, variant.tokens), kScratchAlignment);
  layout.parts = layout.wide_x;
  if (widens_x_first(problem, variant)) {
    layout.parts += sizeof(uint16_t) * x_matrices(problem) * problem.m * wide_x_pitch(problem);
  }
  layout.total = layout.parts;
  if (tuning.split > 1)
    layout.total += sizeof(float) * tuning.split * problem.m * part_pitch(problem);
  return layout;
}

}  // namespace ng::portable
