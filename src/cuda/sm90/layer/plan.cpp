#include "cuda/sm90/layer/plan.hpp"

#include <algorithm>
#include <cmath>

#include "core/fusion.hpp"
#include "cuda/sm90/common/limits.hpp"
#include "cuda/sm90/common/planning.hpp"
#include "cuda/sm90/layer/costs.hpp"

namespace ng::sm90::layer {
namespace {

// A width of tile for one kind of scales. The kernel learns which at run time.
struct Entry {
  size_t tile;
  RecipeId recipe;
};

constexpr auto kEntries = [] {
  std::array<Entry, 2 * kTileTokens.size()> entries{};
  for (size_t i = 0; i < entries.size(); ++i) {
    entries[i] = {i % kTileTokens.size(), i < kTileTokens.size() ? kBlock : kChannel};
  }
  return entries;
}();

const PrologueProblem* input_of(const GemmProblem& problem) {
  return problem.fusion != nullptr && problem.fusion->input.x.present() ? &problem.fusion->input
                                                                        : nullptr;
}

const ExpertsProblem* experts_of(const GemmProblem& problem) {
  return problem.fusion == nullptr ? nullptr : problem.fusion->experts;
}

Role role_of(const GemmProblem& problem) {
  if (experts_of(problem) == nullptr) return Role::kLinear;
  return problem.fusion->combines ? Role::kDown : Role::kGateUp;
}

int64_t tokens_of(const GemmProblem& problem) {
  return experts_of(problem) == nullptr ? problem.m : experts_of(problem)->tokens;
}

bool has_halves(const GemmProblem& problem) {
  return problem.gating.has_gate() && !problem.gating.activation.interleaved;
}

// How many of a layer's own experts its tokens choose, at most and if they choose evenly.
int most_chosen(const GemmProblem& problem) {
  const ExpertsProblem* experts = experts_of(problem);
  return experts == nullptr ? 1 : std::min(experts->slots(), experts->experts);
}

double mean_chosen(const GemmProblem& problem) {
  const ExpertsProblem* experts = experts_of(problem);
  if (experts == nullptr) return 1;
  const double missed = std::max(0.0, 1 - experts->top_k / std::max(1.0, 1.0 * experts->known_ids));
  return std::max(1.0, experts->experts * (1 - std::pow(missed, experts->tokens)));
}

// Of a CTA under kDown. Shares have equal numbers of slots, so popular experts make them uneven.
double most_runs(const GemmProblem& problem, int split) {
  constexpr double kUneven = 0.1;
  const double chosen = mean_chosen(problem);
  const double shared = 1 - 1.0 / experts_of(problem)->tokens;
  return std::ceil(chosen / split) * (1 + kUneven * shared * std::log2(split));
}

const char* input_refusal(const PrologueProblem& input) {
  const Norm& norm = input.norm;
  if (element_bytes(input.x.dtype) != 2) return "it only quantises 16-bit values";
  if (input.cols % 8 != 0) return "it only quantises rows of a multiple of 8 elements";
  if (input.is_norm() && norm.weight.dtype != input.x.dtype && norm.weight.dtype != NG_FLOAT32) {
    return "it takes no norm's weight of another 16-bit dtype";
  }
  for (const Matrix& matrix : {input.x, norm.weight, norm.residual, norm.sum}) {
    if (matrix.present() && !has_aligned_rows(matrix, 16)) {
      return "it only quantises rows that are contiguous, and start at multiples of 16 bytes";
    }
  }
  return writes_over_input(input)
             ? "every CTA reads x and the residual, so neither can be their sum"
             : nullptr;
}

const char* refusal(const GemmProblem& problem, const Entry& entry) {
  const int64_t tokens = tokens_of(problem);
  const int most = kTileTokens[entry.tile];
  if (tokens > most) return "it is for fewer tokens";
  if (tokens <= most - 8) return "it is for more tokens";
  if (const char* reason = recipe_refusal(problem, kRecipes[entry.recipe])) return reason;
  if (problem.x.scales.dtype != NG_FLOAT32 || problem.w.scales.dtype != NG_FLOAT32) {
    return "it only reads FP32 scales";
  }
  if (problem.k > kMostCols) return "its share of x must fit in shared memory";
  if (has_halves(problem) && problem.out_cols() % 8 != 0) return "it takes gates in eights";
  if (const ExpertsProblem* experts = experts_of(problem)) {
    if (experts->slots() > kMostSlots) return "it sorts too few slots";
    if (problem.fusion->combines && problem.epilogue.bias.present()) return "it combines no bias";
  }
  if (problem.n * most_chosen(problem) > kMaxItems) return "the output has too many tiles";
  if (const PrologueProblem* input = input_of(problem)) return input_refusal(*input);
  return problem.k % 16 == 0 ? nullptr : "it only copies rows of a multiple of 16 codes";
}

Needs needs_of(const GemmProblem& problem, const Tuning& tuning) {
  const int split = tuning.split;
  const auto tokens = static_cast<int>(tokens_of(problem));
  const auto k_blocks = static_cast<int>(ceil_div(problem.k, kScaleBlock));
  Needs needs{.role = role_of(problem),
              .x_rows = tokens,
              .blocks = ceil_div(k_blocks, split),
              .k_blocks = k_blocks,
              .entries = ceil_div(tokens, split) * (tuning.ordered ? k_blocks : split)};
  if (needs.role == Role::kDown) {
    const ExpertsProblem& experts = *experts_of(problem);
    needs.x_rows = ceil_div(experts.slots(), split);
    needs.blocks = k_blocks;
    needs.entries = ceil_div(tokens, split) * experts.top_k;
  }
  if (const PrologueProblem* input = input_of(problem)) {
    const bool has_gate = input->is_present() && !input->is_norm() && input->activation.has_gate();
    needs.planes = has_gate || input->norm.residual.present() ? 2 : 1;
    needs.weight_bytes = input->is_norm() ? element_bytes(input->norm.weight.dtype) : 0;
    needs.has_tables = input->is_norm() || input->scaling == Scaling::kRow;
  }
  return needs;
}

// Measured on an H200. The first GEMM has prefetched much of the second one's weights, so whole
// slabs on fewer SMs do better than the costs say.
constexpr double kNarrowUs = 0.4;

// Until the codes are ready.
double input_us(const LayerCosts& costs, const GemmProblem& problem, const Needs& needs,
                int split) {
  const double units = needs.x_rows * needs.blocks;
  const PrologueProblem* input = input_of(problem);
  if (input == nullptr) return costs.copy + units * costs.copy_per_unit;
  const double steps = (input->is_present() ? 1 : 0) + (input->scaling == Scaling::kRow ? 0.5 : 0);
  const bool exchanges = needs.has_tables && split > 1 && needs.role != Role::kDown;
  return costs.convert + units * costs.convert_per_unit +
         steps * (costs.step + units * costs.step_per_unit) + (exchanges ? costs.exchange : 0);
}

// From a last tile's last stage to its output.
double finish_us(const LayerCosts& costs, const Needs& needs, const Tiling& tiling) {
  const int split = tiling.split.value();
  const double adding = tiling.ordered ? costs.ordered + needs.entries * costs.ordered_per_entry +
                                             tiling.k_blocks * costs.ordered_per_block
                                       : needs.entries * costs.finish_per_entry;
  return adding + (split > 1 ? costs.split + split * costs.split_per_block : 0);
}

double estimate_us(const LayerCosts& costs, const GemmProblem& problem,
                   const Arrangement& arrangement, const Target& target) {
  const auto& [needs, tiling, layout] = arrangement;
  const int split = tiling.split.value();
  const double chosen = mean_chosen(problem);
  const double items = tiling.tiles.value() * (needs.role == Role::kGateUp ? chosen : 1);
  // With several tokens the items vary in number, so on average the last round is half full.
  const bool varies = needs.role == Role::kGateUp && problem.m > 1;
  const double rounds = varies ? items / tiling.clusters + 0.5 : std::ceil(items / tiling.clusters);
  const double jobs = rounds * (needs.role == Role::kDown ? most_runs(problem, split) : 1);
  const double stages = jobs * ceil_div(needs.blocks, kStageBlocks);
  const double cta_bytes = jobs * needs.blocks * tiling.rows * kStageRowBytes;

  const double input = input_us(costs, problem, needs, split);
  const double stage = costs.stage + kTileTokens[tile_index(problem)] * costs.stage_per_token +
                       tiling.rows * costs.stage_per_row +
                       (tiling.ordered ? needs.x_rows * costs.ordered_stage_per_token : 0);
  const double compute =
      input + (stages * stage + jobs * costs.tile) * (jobs > 1 ? costs.two_groups : 1);
  const double bytes = chosen * static_cast<double>(problem.n * problem.k);
  const double unused = 1 - 1.0 * tiling.clusters * split / target.sms();
  const double idle = 1 - items / (rounds * tiling.clusters);  // In the last round.
  const double memory = bytes * (1 + unused * costs.unused_cost + idle * costs.idle_cost) /
                        (target.device->memory_gb_per_s * 1e3 * costs.memory_efficiency);
  const double supply =
      std::max(cta_bytes * costs.sm_per_byte, stages / layout.stages * costs.latency);
  // Memory idles once the free stages are full, until the codes are ready.
  const double later = std::max(0.0, 1 - layout.free_stages / stages);
  const double stall = later > 0 ? std::max(0.0, input - memory * (1 - later)) : 0;
  const bool is_narrow = needs.role == Role::kDown && tiling.rows < kSlab;
  const double start = costs.launch + tiling.clusters * split * costs.launch_per_cta +
                       (jobs > 1 ? costs.second_job : 0);
  return start + (is_narrow ? kNarrowUs : 0) + input * costs.exposed_input +
         finish_us(costs, needs, tiling) +
         blend(costs.blend, {compute, memory + stall * costs.stall, supply + stall * costs.stall});
}

// The lowest tiles that take the fewest rounds.
int balanced_rows(const GemmProblem& problem, int split, const Target& target) {
  const int clusters = std::max(1, resident_clusters(split, 1, target));
  const double rows = static_cast<double>(problem.n) *
                      (role_of(problem) == Role::kGateUp ? mean_chosen(problem) : 1) / clusters;
  return static_cast<int>(std::ceil(rows / std::ceil(rows / kSlab)));
}

void add_heights(const GemmProblem& problem, int split, bool ordered, const Target& target,
                 std::vector<Config>& configs) {
  // In an ordered split, a warp's rows must share their block scales.
  const int box_step = ordered ? kWarpRows : 8;
  if (has_halves(problem) && problem.out_cols() % box_step != 0) return;
  const int step = box_step * (has_halves(problem) ? 2 : 1);
  // A share of the slots is no split of a sum.
  const bool keeps_bits = split == 1 || ordered || role_of(problem) == Role::kDown;
  if (target.options.batch_invariant && !keeps_bits) return;
  for (int rows = round_up(balanced_rows(problem, split, target), step); rows <= kSlab;
       rows += step) {
    const Arrangement arrangement = arrange(problem, {rows, split, ordered}, target);
    if (arrangement.tiling.clusters == 0) continue;
    configs.push_back(
        {.values = {rows, split, input_of(problem) == nullptr ? 0 : 1, ordered ? 1 : 0},
         .estimated_us = estimate_us(kLayerCosts, problem, arrangement, target),
         .split = keeps_bits ? 1 : split});
  }
}

const char* configure(const GemmProblem& problem, const Entry& entry, const Target& target,
                      std::vector<Config>& configs) {
  if (const char* reason = refusal(problem, entry)) return reason;
  const bool shares_slots = role_of(problem) == Role::kDown;
  const int64_t parts =
      shares_slots ? experts_of(problem)->slots() : ceil_div(problem.k, kScaleBlock);
  const size_t first = configs.size();
  for (int split = 1; split <= std::min<int64_t>(parts, kMostSplit); ++split) {
    add_heights(problem, split, false, target, configs);
    if (split > 1 && !shares_slots) add_heights(problem, split, true, target, configs);
  }
  return configs.size() > first ? nullptr : "its share of x must fit in shared memory";
}

KernelInfo describe(const Entry& entry) {
  const Recipe& recipe = kRecipes[entry.recipe];
  return {
      .name = format("sm90_layer_%s_%dx%d", recipe.name, kTileTokens[entry.tile], kSlab),
      .operation = pairing_of(recipe.w).operation,
      .formats = recipe.formats,
      .requirements = "rows of x and w contiguous and at multiples of 16 bytes",
      .tags = "wgmma tma latency",
      .parameters = {"rows", "split", "quantises", "ordered"},
      .takes = {.x = {pairing_of(recipe.w).x},
                .w = {recipe.w},
                .gatings = {Scaling::kNone},
                .fusion = true},
  };
}

}  // namespace

Kind kind_of(const GemmProblem& problem) {
  const PrologueProblem* input = input_of(problem);
  if (input == nullptr) return {role_of(problem), NG_FLOAT8_E4M3};
  const Step step = input->is_norm() ? Step::kNorm : Step::kActivation;
  return {role_of(problem), input->x.dtype, input->is_present() ? step : Step::kNone};
}

size_t tile_index(const GemmProblem& problem) {
  return tokens_of(problem) > kTileTokens[0] ? 1 : 0;
}

Arrangement arrange(const GemmProblem& problem, const Tuning& tuning, const Target& target) {
  const int tokens = kTileTokens[tile_index(problem)];
  Needs needs = needs_of(problem, tuning);
  const bool halves = has_halves(problem);
  const int box_rows = halves ? tuning.rows / 2 : tuning.rows;
  const auto box_extent = static_cast<int>(halves ? problem.out_cols() : problem.n);
  const int tiles = ceil_div(box_extent, box_rows);
  const int items = tiles * (needs.role == Role::kGateUp ? most_chosen(problem) : 1);
  Tiling tiling{.split = Divisor(tuning.split),
                .tiles = Divisor(tiles),
                .clusters = std::min(items, resident_clusters(tuning.split, 1, target)),
                .k_blocks = needs.k_blocks,
                .rows = tuning.rows,
                .box_rows = box_rows,
                .up_offset = box_extent,
                .ordered = tuning.ordered};
  const int rounds = ceil_div(items, std::max(1, tiling.clusters));
  needs.inboxes = std::min(rounds, 2);

  const int room = target.device->shared_bytes_per_block;
  const int64_t loads = int64_t{rounds} * ceil_div(needs.blocks, kStageBlocks) *
                        (needs.role == Role::kDown ? needs.x_rows : 1);
  Layout layout = layout_of(needs, tokens, tuning.rows, 0, room);
  int stages = static_cast<int>(
      std::min<int64_t>({loads, kMostStages, (room - layout.ring) / layout.stage_bytes}));
  for (; stages >= std::min<int64_t>(loads, kMinStages); --stages) {
    layout = layout_of(needs, tokens, tuning.rows, stages, room);
    if (layout.total <= room) return {needs, tiling, layout};
  }
  tiling.clusters = 0;
  return {needs, tiling, layout};
}

std::vector<Kernel<GemmProblem>> gemm_kernels() {
  const auto start = [](const GemmProblem& problem, auto /*index*/, const auto& config,
                        const Launch& launch) {
    const Tuning tuning{config.values[0], config.values[1], config.values[3] != 0};
    return launch_gemm(problem, tuning, launch);
  };
  return kernels_of(kEntries, describe, configure, start);
}

}  // namespace ng::sm90::layer
