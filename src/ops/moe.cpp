#include "ops/moe.hpp"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <string_view>

#include "core/experts_problem.hpp"
#include "core/gemm_key.hpp"
#include "cpu/expert_steps.hpp"
#include "cuda/experts/steps.hpp"
#include "ops/arena.hpp"
#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"

namespace ng::ops {
namespace {

using Args = ng_moe_args;

// Keeps every size in scratch far from overflowing.
constexpr int64_t kMaxActivations = int64_t{1} << 48;

struct Product {
  GemmProblem problem;
  registry::Plan plan;
};

struct Layer {
  ExpertsProblem problem;
  Product gate_up;
  Product down;
  void* product_scratch = nullptr;
};

Status check_extents(const Args& args, const OperandReader& down) {
  const auto [stacked, experts, hidden, intermediate] = down.extents();
  const int64_t slots = args.expert_ids.shape[0] * args.expert_ids.shape[1];
  const int64_t most_slots =
      std::min(kMaxExtent, kMaxActivations / std::max({hidden, 2 * intermediate, int64_t{1}}));
  if (experts > kMaxExperts) {
    return invalid_argument("%s has %" PRId64 " experts; it should have at most %d",
                            down.codes().name, experts, kMaxExperts);
  }
  if (intermediate == 0) {
    return invalid_argument("%s has 0 columns; it should have 1 or more", down.codes().name);
  }
  if (args.expert_ids.shape[1] == 0) {
    return invalid_argument("expert_ids has 0 columns; it should have 1 or more");
  }
  if (slots > most_slots) {
    return invalid_argument("expert_ids has %" PRId64 " elements; it should have at most %" PRId64,
                            slots, most_slots);
  }
  if (args.first_expert < 0) {
    return invalid_argument("first_expert is %d; it should be 0 or more", args.first_expert);
  }
  if (args.first_expert != 0 && args.expert_map.dtype != NG_ABSENT) {
    return invalid_argument("first_expert is %d; with expert_map it should be 0",
                            args.first_expert);
  }
  return {};
}

// Tokens keep their own format where the weights take it.
Format input_format(const Format& w, int32_t x_dtype) {
  for (const Pairing& pairing : kPairings) {
    if (pairing.w == w && pairing.x.dtype() == x_dtype) return pairing.x;
  }
  return pairing_of(w).x;
}

Status read_weights(OperandReader& w, const Args& args, GemmProblem& gemm) {
  NG_TRY(w.read_codes({3, 3}, gemm.w));
  if (gemm.w.format.scale_cols == kSmallBlock) {
    return unsupported("%s is %s; the expert layer takes no scale for each 32 of K", w.codes().name,
                       format_name(gemm.w.format));
  }
  gemm.n = w.extents().rows;
  gemm.k = w.extents().k;
  gemm.x.format = input_format(gemm.w.format, args.x.dtype);
  return take_groups(w, args.expected_rows, gemm.grouping);
}

Status check_arguments(const MoeForm& form, const Args& args, bool planning, Layer& layer) {
  const Argument x{"x", args.x};
  const Argument ids{"expert_ids", args.expert_ids};
  const Argument weights{"expert_weights", args.expert_weights};
  const Argument map{"expert_map", args.expert_map};
  const Argument out{"out", args.out};
  OperandReader gate_up(args.w_gate_up, form.gate_up);
  OperandReader down(args.w_down, form.down);
  GemmProblem& first = layer.gate_up.problem;
  GemmProblem& second = layer.down.problem;
  NG_TRY(check_tensor(x, kFloats, 2));
  NG_TRY(check_tensor(ids, kIndices, 2));
  NG_TRY(check_tensor(weights, kFloats, 2));
  NG_TRY(check_tensor(map, {NG_ABSENT, NG_INT32, NG_INT64}, 1));
  NG_TRY(read_weights(gate_up, args, first));
  NG_TRY(read_weights(down, args, second));
  NG_TRY(check_tensor(out, kFloats, 2));

  const int64_t tokens = args.x.shape[0];
  const int64_t hidden = args.x.shape[1];
  const int64_t top_k = args.expert_ids.shape[1];
  const int64_t experts = second.grouping.groups;
  NG_TRY(check_shape(ids, {tokens, top_k}, "[T, top_k] with the T of x"));
  NG_TRY(check_shape(weights, {tokens, top_k}, "the shape of expert_ids"));
  NG_TRY(
      down.check_extents({true, experts, hidden, second.k}, "[E, H, I] elements with the H of x"));
  NG_TRY(gate_up.check_extents({true, experts, 2 * second.k, hidden},
                               "[E, 2I, H] elements for w_down of [E, H, I]"));
  NG_TRY(gate_up.read_scales(true, first.w, first.epilogue.w_global));
  NG_TRY(down.read_scales(true, second.w, second.epilogue.w_global));
  NG_TRY(check_shape(out, {tokens, hidden}, "the shape of x"));
  NG_TRY(check_extents(args, down));
  // Only the first kernel reads x, and only the last writes out.
  const bool in_place = same_elements(args.out, args.x);
  NG_TRY(check_memory({out},
                      {in_place ? ids : x, ids, weights, map, gate_up.codes(), gate_up.scale(),
                       gate_up.global_scale(), down.codes(), down.scale(), down.global_scale()},
                      planning));
  const std::string_view operation = pairing_of(first.w.format).operation;
  if (first.x.format == second.x.format && operation == pairing_of(second.w.format).operation)
    return {};
  return unsupported("w_gate_up is %s and w_down is %s; they should have one format",
                     format_name(first.w.format), format_name(second.w.format));
}

ExpertsProblem as_problem(const Args& args, const Format& input) {
  ExpertsProblem problem;
  problem.tokens = static_cast<int>(args.x.shape[0]);
  problem.top_k = static_cast<int>(args.expert_ids.shape[1]);
  problem.experts = static_cast<int>(args.w_down.codes.shape[0]);
  problem.first_expert = args.first_expert;
  problem.x = as_matrix(args.x);
  problem.ids = as_matrix(args.expert_ids);
  problem.weights = as_matrix(args.expert_weights);
  problem.out = as_matrix(args.out);
  problem.map = as_matrix(args.expert_map);
  problem.known_ids =
      problem.map.present() ? static_cast<int>(args.expert_map.shape[0]) : problem.experts;
  if (args.scale != nullptr) problem.scale = *args.scale;
  problem.input = input;
  return problem;
}

// The mean rows of an expert that has any, if tokens choose evenly.
int64_t even_share(const ExpertsProblem& problem) {
  const double choices = std::max(problem.known_ids, 1);
  const double missed = std::max(0.0, 1 - problem.top_k / choices);
  return std::llround(problem.slots() / (choices * (1 - std::pow(missed, problem.tokens))));
}

// A product's strides, which are all that its plan needs of the scratch.
void shape_product(const ExpertsProblem& layer, GemmProblem& gemm) {
  gemm.m = layer.slots();
  const Format& input = layer.input;
  gemm.x.codes = {nullptr, input.dtype(), 0, round_up(gemm.k, kScaleBlock), 1};
  if (input.scale_type != ScaleType::kNone) {
    gemm.x.scales = {nullptr, NG_FLOAT32, 0, 1, input.scales_spans() ? round_up(gemm.m, 4) : 1};
  }
  gemm.epilogue.out = {nullptr, layer.result_dtype(), 0, round_up(gemm.n, 64), 1};
  gemm.grouping.layout = GroupLayout::kEnds;
  gemm.grouping.index = {nullptr, NG_INT32, 0, 0, 1};
  if (gemm.grouping.expected_rows == 0) gemm.grouping.expected_rows = even_share(layer);
}

// Places a planned product in the scratch, and returns what the other steps know of it.
ExpertProduct place_product(Product& product, int32_t* ends, void* codes, void* out, Arena& arena) {
  GemmProblem& gemm = product.problem;
  gemm.x.codes.data = codes;
  if (Matrix& scales = gemm.x.scales; scales.present()) {
    const bool by_span = gemm.x.format.scales_spans();
    scales.data =
        arena.take(sizeof(float) * (by_span ? scales.col_stride * gemm.x_scale_cols() : gemm.m));
  }
  gemm.epilogue.out.data = out;
  gemm.grouping.index.data = ends;
  const int height = product.plan.config.tile_tokens;
  void* list = height == 0 ? nullptr : arena.take(tile_list_bytes(gemm, height));
  if (list != nullptr) gemm.grouping.list = tile_list_at(list);
  return {static_cast<int>(gemm.k), gemm.x.codes,       gemm.x.scales,
          gemm.epilogue.out,        gemm.grouping.list, height};
}

// Returns the size of the scratch. The second product reuses the large buffers of the first.
size_t place_in_scratch(Layer& layer, void* scratch) {
  ExpertsProblem& problem = layer.problem;
  const GemmProblem& first = layer.gate_up.problem;
  const GemmProblem& second = layer.down.problem;
  Arena arena(scratch);
  problem.rows = static_cast<int32_t*>(arena.take(sizeof(int32_t) * problem.slots()));
  problem.ends = static_cast<int32_t*>(arena.take(sizeof(int32_t) * problem.experts));
  void* codes = arena.take(first.m * element_bytes(problem.input.dtype()) *
                           std::max(first.x.codes.row_stride, second.x.codes.row_stride));
  void* out = arena.take(first.m * element_bytes(problem.result_dtype()) *
                         std::max(first.epilogue.out.row_stride, second.epilogue.out.row_stride));
  problem.gate_up = place_product(layer.gate_up, problem.ends, codes, out, arena);
  problem.down = place_product(layer.down, problem.ends, codes, out, arena);
  layer.product_scratch = arena.take(
      std::max(layer.gate_up.plan.config.scratch_bytes, layer.down.plan.config.scratch_bytes));
  return arena.used();
}

Status plan_product(Dispatch& steps, const ExpertsProblem& layer, Product& product) {
  NG_TRY(steps.prepare());
  shape_product(layer, product.problem);
  const registry::Plan* plan = nullptr;
  NG_TRY(steps.find_plan(product.problem, product.plan, plan));
  if (plan != &product.plan) product.plan = *plan;
  return {};
}

Status run_layer(const Layer& layer, const ExpertSteps& steps, Launch launch) {
  launch.scratch = layer.product_scratch;
  const Launch inner = launch.before_another();
  NG_TRY(steps.route(layer.problem, inner));
  NG_TRY(run_plan(layer.gate_up.plan, layer.gate_up.problem, inner));
  NG_TRY(steps.activate(layer.problem, inner));
  NG_TRY(run_plan(layer.down.plan, layer.down.problem, inner));
  return steps.combine(layer.problem, launch);
}

}  // namespace

Status moe_as(const MoeForm& form, const Args& args, const ng_call& call, ng_plan* report) {
  Layer layer;
  NG_TRY(check_arguments(form, args, report != nullptr, layer));
  const int device = args.x.device;
  const char* operation = pairing_of(layer.gate_up.problem.w.format).operation;
  if (args.x.shape[0] == 0 || args.x.shape[1] == 0) {
    return dispatch_nothing(operation, device, call, report);
  }
  layer.problem = as_problem(args, layer.gate_up.problem.x.format);

  // The caller hears of the first product's candidates only.
  Unheard unheard(report);
  Dispatch first(operation, device, call, report);
  Dispatch second(operation, device, call, unheard.get());
  NG_TRY(plan_product(first, layer.problem, layer.gate_up));
  NG_TRY(plan_product(second, layer.problem, layer.down));

  const size_t scratch_bytes = place_in_scratch(layer, nullptr);
  if (report != nullptr) {
    first.report(layer.gate_up.plan, scratch_bytes);
    return {};
  }
  Launch launch;
  NG_TRY(first.begin_launch(layer.gate_up.plan, scratch_bytes, launch));
  place_in_scratch(layer, launch.scratch);
#ifdef NG_WITH_CUDA
  if (device != NG_CPU) return run_layer(layer, portable::expert_steps(), launch);
#endif
  return run_layer(layer, cpu::expert_steps(), launch);
}

Status moe(const Args& args, const ng_call& call, ng_plan* report) {
  static constexpr MoeForm kForm{NG_OPERAND_NAMES("w_gate_up"), NG_OPERAND_NAMES("w_down")};
  return moe_as(kForm, args, call, report);
}

}  // namespace ng::ops
