// The expert layer as a sort, two grouped GEMMs with the activation between them, and a sum.
#include <algorithm>
#include <cmath>

#include "core/gemm_key.hpp"
#include "cpu/expert_steps.hpp"
#include "cuda/experts/steps.hpp"
#include "ops/arena.hpp"
#include "ops/dispatch.hpp"
#include "ops/moe_layer.hpp"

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

Status plan_product(Dispatch& steps, const ExpertsProblem& layer, Product& product) {
  NG_TRY(steps.prepare());
  shape_product(layer, product);
  const registry::Plan* plan = nullptr;
  NG_TRY(steps.find_plan(product.gemm, product.plan, plan));
  if (plan != &product.plan) product.plan = *plan;
  return {};
}

void place_product(Product& product, int32_t* ends, void* codes, void* out, Arena& arena) {
  GemmProblem& gemm = product.gemm;
  ExpertProduct& shared = product.shared;
  gemm.x.codes.data = codes;
  if (Matrix& scales = gemm.x.scales; scales.present()) {
    const int64_t groups = ceil_div(gemm.k, 1 << shared.group_shift);
    scales.data = arena.take(
        sizeof(float) * (shared.scaling == Scaling::kGroup ? scales.col_stride * groups : gemm.m));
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

// Returns the GEMMs' own scratch. The second one reuses the large buffers of the first.
void* place_in_scratch(ExpertsProblem& problem, Product& first, Product& second, Arena& arena) {
  const auto take_indices = [&](int count) {
    return static_cast<int32_t*>(arena.take(sizeof(int32_t) * count));
  };
  const auto take_rows = [&](const Matrix& one, const Matrix& other) {
    return arena.take(problem.slots() * std::max(one.row_stride * element_bytes(one.dtype),
                                                 other.row_stride * element_bytes(other.dtype)));
  };
  problem.rows = take_indices(problem.slots());
  problem.ends = take_indices(problem.experts);
  if (problem.activates_by_expert()) problem.row_experts = take_indices(problem.slots());
  void* codes = take_rows(first.gemm.x.codes, second.gemm.x.codes);
  void* out = take_rows(first.gemm.epilogue.out, second.gemm.epilogue.out);
  place_product(first, problem.ends, codes, out, arena);
  place_product(second, problem.ends, codes, out, arena);
  return arena.take(std::max(first.plan.config.scratch_bytes, second.plan.config.scratch_bytes));
}

ExpertSteps steps_for([[maybe_unused]] int device) {
#ifdef NG_WITH_CUDA
  if (device != NG_CPU)
    return {portable::sort_slots, portable::activate_rows, portable::combine_rows};
#endif
  return cpu::expert_steps();
}

}  // namespace

Status run_sorted_moe(MoeLayer& layer, const ng_call& call, ng_plan* report) {
  ExpertsProblem& problem = layer.problem;
  Product gate_up{layer.gate_up, problem.gate_up};
  Product down{layer.down, problem.down};
  // The caller hears of the first product's candidates only.
  Unheard unheard(report);
  Dispatch first(layer.gate_up_operation, layer.device, call, report);
  Dispatch second(layer.down_operation, layer.device, call, unheard.get());
  NG_TRY(plan_product(first, problem, gate_up));
  NG_TRY(plan_product(second, problem, down));

  Arena sizes(nullptr);
  place_in_scratch(problem, gate_up, down, sizes);
  if (report != nullptr) {
    first.report(gate_up.plan, sizes.used());
    return {};
  }
  Launch launch;
  NG_TRY(first.begin_launch(gate_up.plan, sizes.used(), launch));
  Arena arena(launch.scratch);
  launch.scratch = place_in_scratch(problem, gate_up, down, arena);

  const ExpertSteps steps = steps_for(layer.device);
  const Launch inner = launch.before_another();
  NG_TRY(steps.sort(problem, inner));
  NG_TRY(run_plan(gate_up.plan, gate_up.gemm, inner));
  NG_TRY(steps.activate(problem, inner));
  NG_TRY(run_plan(down.plan, down.gemm, inner));
  return steps.combine(problem, launch);
}

}  // namespace ng::ops
