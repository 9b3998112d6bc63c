// The expert layer as a sort, two grouped GEMMs with the activation between them, and a sum. Where
// the planner prefers, the first GEMM applies that activation, and gathers its tokens too.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "cpu/expert_steps.hpp"
#include "cuda/experts/steps.hpp"
#include "ops/arena.hpp"
#include "ops/dispatch.hpp"
#include "ops/moe_layer.hpp"
#include "ops/upcoming.hpp"
#include "registry/forms.hpp"

namespace ng::ops {
namespace {

// One GEMM, with what the other steps know of it.
struct Product {
  GemmProblem& gemm;
  ExpertProduct& shared;
  registry::Plan plan{};
};

// The mean rows of an expert that has any, if tokens choose evenly.
int64_t even_share(const ExpertsProblem& problem) {
  const double choices = std::max(problem.known_ids, 1);
  const double missed = std::max(0.0, 1 - problem.top_k / choices);
  return std::llround(problem.slots() / (choices * (1 - std::pow(missed, problem.tokens))));
}

// A product's strides, which are all that its plan needs of the scratch.
void shape_product(const ExpertsProblem& layer, Product& product) {
  GemmProblem& gemm = product.gemm;
  gemm.m = layer.slots();
  const Format& input = gemm.x.format;
  gemm.x.codes = {nullptr, input.dtype(), 0, round_up(gemm.k, kScaleBlock), 1};
  if (product.shared.scaling == Scaling::kGroup) {
    // The Hopper loops copy the scales of four neighbouring tokens at once.
    gemm.x.scales = {nullptr, NG_FLOAT32, 0, 1, round_up(gemm.m, 4)};
  } else if (product.shared.scaling != Scaling::kNone) {
    gemm.x.scales = {nullptr, NG_FLOAT32, 0, 1, input.scales_sum() ? 1 : 0};
  }
  gemm.epilogue.out = {nullptr, layer.inner_dtype, 0, round_up(gemm.n, 64), 1};
  gemm.grouping.layout = GroupLayout::kEnds;
  gemm.grouping.index = {nullptr, NG_INT32, 0, 0, 1};
  if (gemm.grouping.expected_rows == 0) gemm.grouping.expected_rows = even_share(layer);
}

// Those that name a local expert.
double expected_slots(const GemmProblem& gemm) {
  return static_cast<double>(expected_groups(gemm) * expected_rows(gemm));
}

// The first GEMM, writing the second one's input.
registry::FusedForm gated_form(const ExpertsProblem& layer, const GemmProblem& first,
                               const GemmProblem& second) {
  registry::FusedForm form{first, 1};
  form.problem.gating = {layer.activation, layer.inner_dtype, Scaling::kGroup,
                         layer.down.pow2_scales, second.x.scales};
  form.problem.epilogue.out = second.x.codes;
  form.saved_bytes = expected_slots(first) *
                     static_cast<double>(first.n * element_bytes(layer.inner_dtype) + second.k);
  return form;
}

// That, reading each token where the sort has converted it once. A token's scales lie together.
registry::FusedForm gathering(registry::FusedForm form, const ExpertsProblem& layer) {
  GemmProblem& gemm = form.problem;
  gemm.gather.count = layer.tokens;
  if (layer.gate_up.scaling == Scaling::kGroup) {
    gemm.x.scales.row_stride = ceil_div(gemm.k, 1 << layer.gate_up.group_shift);
    gemm.x.scales.col_stride = 1;
  }
  // The copies are neither written nor read.
  form.saved_bytes += 2 * (expected_slots(gemm) - layer.tokens) *
                      static_cast<double>(gemm.k * element_bytes(gemm.x.codes.dtype));
  return form;
}

Status plan_first(const Dispatch& steps, const MoeLayer& whole, Product& first,
                  const GemmProblem& second) {
  const ExpertsProblem& layer = whole.problem;
  const ExpertProduct& down = layer.down;
  if (down.scaling != Scaling::kGroup || 1 << down.group_shift != kScaleBlock ||
      layer.up_scale.present() || whole.adapters) {
    return steps.copy_plan(first.gemm, first.plan);
  }
  const registry::FusedForm gated = gated_form(layer, first.gemm, second);
  const std::array all{gathering(gated, layer), gated};
  const auto forms = std::span(all).subspan(layer.converts_each_slot() ? 1 : 0);
  NG_TRY(steps.copy_plan(registry::GemmForms{first.gemm, forms}, first.plan));
  if (first.plan.form) first.gemm = forms[*first.plan.form].problem;
  return {};
}

// The sort writes its list of tiles, and the kernel after the sort lets it start only when that,
// and whatever wrote the weights, has ended.
Status plan_second(const MoeLayer& layer, const ng_call& call, ng_plan* report, Product& second) {
  Dispatch steps(layer.down_operation, layer.device, call, report);
  NG_TRY(steps.prepare());
  steps.follow_own_kernel();
  return steps.copy_plan(second.gemm, second.plan);
}

int64_t input_rows(const GemmProblem& gemm) {
  return gemm.gather.present() ? gemm.gather.count : gemm.m;
}

void place_product(Product& product, int32_t* ends, void* codes, void* out, Arena& arena) {
  GemmProblem& gemm = product.gemm;
  ExpertProduct& shared = product.shared;
  gemm.x.codes.data = codes;
  if (Matrix& scales = gemm.x.scales; scales.present()) {
    const int64_t groups =
        shared.scaling == Scaling::kGroup ? ceil_div(gemm.k, 1 << shared.group_shift) : 1;
    scales.data = arena.take(sizeof(float) * round_up(input_rows(gemm), 4) * groups);
  }
  gemm.epilogue.out.data = out;
  gemm.grouping.index.data = ends;
  const int height = product.plan.config.tile_tokens;
  void* list = height == 0 ? nullptr : arena.take(tile_list_bytes(gemm, height));
  if (list != nullptr) gemm.grouping.list = tile_list_at(list);
  shared.codes = gemm.x.codes;
  shared.scales = gemm.x.scales;
  shared.out = gemm.epilogue.out;
  shared.list = gemm.grouping.list;
  shared.tile_tokens = height;
}

// Returns the GEMMs' own scratch. Two large buffers serve in turn, since each kernel reads only
// what the one before has written.
void* place_in_scratch(ExpertsProblem& problem, Product& first, Product& second, Arena& arena) {
  const auto take_indices = [&](int count) {
    return static_cast<int32_t*>(arena.take(sizeof(int32_t) * count));
  };
  const auto row_bytes = [](const Matrix& matrix) {
    return matrix.row_stride * element_bytes(matrix.dtype);
  };
  const bool is_gated = first.gemm.gating.present();
  problem.rows = take_indices(problem.slots());
  problem.ends = take_indices(problem.experts);
  if (problem.activates_by_expert()) problem.row_experts = take_indices(problem.slots());
  if (first.gemm.gather.present()) {
    first.gemm.gather.rows = problem.sources = take_indices(problem.slots());
  }
  const int64_t input = problem.slots() * row_bytes(second.gemm.x.codes);
  const int64_t result = problem.slots() * row_bytes(second.gemm.epilogue.out);
  void* one = arena.take(
      std::max(input_rows(first.gemm) * row_bytes(first.gemm.x.codes), is_gated ? result : input));
  void* other = arena.take(
      std::max(problem.slots() * row_bytes(first.gemm.epilogue.out), is_gated ? input : result));
  place_product(first, problem.ends, one, other, arena);
  if (is_gated) std::swap(one, other);
  place_product(second, problem.ends, one, other, arena);
  first.gemm.gating.scale.data = second.gemm.x.scales.data;
  second.gemm.grouping.list.is_settled = true;
  return arena.take(std::max(first.plan.config.scratch_bytes, second.plan.config.scratch_bytes));
}

ExpertSteps steps_for([[maybe_unused]] int device) {
#ifdef NG_WITH_CUDA
  if (device != NG_CPU)
    return {portable::sort_slots, portable::activate_rows, portable::combine_rows,
            portable::pair_rows};
#endif
  return cpu::expert_steps();
}

}  // namespace

Status run_sorted_moe(MoeLayer& layer, const ng_call& call, ng_plan* report) {
  ExpertsProblem& problem = layer.problem;
  Product gate_up{layer.gate_up, problem.gate_up};
  Product down{layer.down, problem.down};
  shape_product(problem, gate_up);
  shape_product(problem, down);
  Dispatch first(layer.gate_up_operation, layer.device, call, report);
  NG_TRY(first.prepare());
  NG_TRY(plan_first(first, layer, gate_up, down.gemm));
  // The caller hears of the first product's candidates only. A kernel that is forced for the sake
  // of the activation need not suit the second.
  Unheard unheard(report);
  Status status = plan_second(layer, call, unheard.get(), down);
  if (!status.ok() && gate_up.plan.form) {
    status = plan_second(layer, unforced(call), unheard.get(), down);
  }
  NG_TRY(std::move(status));

  Arena sizes(nullptr);
  place_in_scratch(problem, gate_up, down, sizes);
  MoeAdapters* const adapters = layer.adapters ? &*layer.adapters : nullptr;
  if (adapters != nullptr) {
    adapters->place(problem, sizes);
    NG_TRY(adapters->plan(layer.device, call, report));
  }
  if (report != nullptr) {
    first.report(gate_up.plan, sizes.used());
    return {};
  }
  Launch launch;
  NG_TRY(first.begin_launch(gate_up.plan, sizes.used(), launch));
  Arena arena(launch.scratch);
  launch.scratch = place_in_scratch(problem, gate_up, down, arena);
  if (adapters != nullptr) adapters->place(problem, arena);

  const ExpertSteps steps = steps_for(layer.device);
  Launch inner = launch.before_another();
  Launch sort = inner;
  sort.upcoming = upcoming_of(gate_up.gemm);
  NG_TRY(steps.sort(problem, sort));
  if (adapters != nullptr) NG_TRY(adapters->before_gate_up(problem, steps, inner));
  NG_TRY(run_plan(gate_up.plan, gate_up.gemm, inner));
  if (adapters != nullptr) NG_TRY(adapters->after_gate_up(problem, inner));
  if (!gate_up.plan.form) NG_TRY(steps.activate(problem, inner));
  if (adapters != nullptr) NG_TRY(adapters->before_down(problem, steps, inner));
  inner.target.options.constant_weights = true;  // As it was planned.
  NG_TRY(run_plan(down.plan, down.gemm, inner));
  if (adapters != nullptr) NG_TRY(adapters->after_down(problem, inner));
  return steps.combine(problem, launch);
}

}  // namespace ng::ops
