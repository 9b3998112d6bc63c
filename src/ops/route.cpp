#include "ops/route.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/experts_problem.hpp"
#include "core/gemm_key.hpp"
#include "core/route_problem.hpp"
#include "ops/arena.hpp"
#include "ops/dispatch.hpp"
#include "ops/layer.hpp"
#include "ops/matmul.hpp"

namespace ng::ops {
namespace {

using Args = ng_route_args;

// Returns the logits' columns in `cols`.
Status check_input(const Args& args, int64_t& cols) {
  const Argument weight{"weight", args.weight};
  NG_TRY(
      check_tensor({"x", args.x}, weight.present() ? Dtypes{NG_FLOAT16, NG_BFLOAT16} : kFloats, 2));
  NG_TRY(check_tensor(weight, {NG_ABSENT, static_cast<ng_dtype>(args.x.dtype)}, 2));
  cols = weight.present() ? args.weight.shape[0] : args.x.shape[1];
  return check_shape(weight, {cols, args.x.shape[1]}, "a row for each logit, with the H of x");
}

Status read_counts(const Args& args, int64_t cols, RouteProblem& problem) {
  const Argument ids{"expert_ids", args.expert_ids};
  const Argument weights{"expert_weights", args.expert_weights};
  NG_TRY(check_tensor(ids, {NG_INT32}, 2));
  NG_TRY(check_tensor(weights, {NG_FLOAT32}, 2));
  const int64_t slots = args.expert_ids.shape[1];
  NG_TRY(check_shape(ids, {args.x.shape[0], slots}, "a row for each of x"));
  NG_TRY(check_shape(weights, {args.x.shape[0], slots}, "the shape of expert_ids"));

  constexpr int kMaxSharedExperts = 64;
  const int shared = args.shared_experts;
  if (shared < 0 || shared > kMaxSharedExperts) {
    return invalid_argument("shared_experts is %d; it should be from 0 to %d", shared,
                            kMaxSharedExperts);
  }
  const int64_t experts = cols - (args.shared_gates != 0 ? shared : 0);
  if (experts < 1 || experts > kMaxExperts) {
    return invalid_argument("%s gives logits for %" PRId64 " routed experts; it should for 1 to %d",
                            args.weight.dtype == NG_ABSENT ? "x" : "weight", experts, kMaxExperts);
  }
  if (slots <= shared || slots - shared > experts) {
    return invalid_argument("top_k, the columns of expert_ids less shared_experts, is %" PRId64
                            "; it should be from 1 to the %" PRId64 " experts",
                            slots - shared, experts);
  }
  problem.tokens = static_cast<int>(args.x.shape[0]);
  problem.experts = static_cast<int>(experts);
  problem.top_k = static_cast<int>(slots - shared);
  problem.shared_experts = shared;
  problem.shared_gates = args.shared_gates != 0;
  problem.ids = as_matrix(args.expert_ids);
  problem.weights = as_matrix(args.expert_weights);
  return {};
}

Status read_vector(Argument vector, int count, const char* meaning, Matrix& matrix) {
  NG_TRY(check_tensor(vector, kOptionalFloats, 1));
  matrix = as_matrix(vector.tensor);
  return check_shape(vector, {count}, meaning);
}

Status read_scoring(const Args& args, RouteProblem& problem) {
  if (args.scoring < NG_SCORING_SOFTMAX || args.scoring > NG_SCORING_SQRT_SOFTPLUS) {
    return invalid_argument("scoring is %d; it should be an ng_scoring, from 0 to %d", args.scoring,
                            NG_SCORING_SQRT_SOFTPLUS);
  }
  problem.scoring = static_cast<ng_scoring>(args.scoring);
  problem.renormalize = args.renormalize != 0;
  if (args.scale != nullptr) problem.scale = *args.scale;
  constexpr const char* kEach = "one for each routed expert";
  NG_TRY(read_vector({"bias", args.bias}, problem.cols(), "one for each logit", problem.bias));
  NG_TRY(read_vector({"selection_bias", args.selection_bias}, problem.experts, kEach,
                     problem.selection_bias));
  return read_vector({"expert_scale", args.expert_scale}, problem.experts, kEach,
                     problem.expert_scale);
}

Status read_groups(const Args& args, RouteProblem& problem) {
  problem.groups = args.groups == 0 ? 1 : args.groups;
  problem.top_groups = args.top_groups == 0 ? 1 : args.top_groups;
  if (problem.groups < 1 || problem.experts % problem.groups != 0) {
    return invalid_argument("groups is %d; it should be positive, and divide the %d experts",
                            problem.groups, problem.experts);
  }
  const int least = ceil_div(problem.top_k, problem.experts / problem.groups);
  if (problem.top_groups >= least && problem.top_groups <= problem.groups) return {};
  return invalid_argument("top_groups is %d; it should be from %d, to hold top_k experts, to %d",
                          problem.top_groups, least, problem.groups);
}

Status read_table(const Args& args, RouteProblem& problem) {
  const Argument table{"table", args.table};
  const Argument tokens{"token_ids", args.token_ids};
  if (table.present() != tokens.present()) {
    return invalid_argument("%s is absent; table and token_ids should be given together",
                            table.present() ? tokens.name : table.name);
  }
  if (!table.present()) return {};
  NG_TRY(check_tensor(table, kIndices, 2));
  NG_TRY(check_tensor(tokens, kIndices, 1));
  NG_TRY(check_shape(table, {args.table.shape[0], problem.top_k}, "[V, top_k]"));
  NG_TRY(check_shape(tokens, {problem.tokens}, "one for each row of x"));
  problem.table = as_matrix(args.table);
  problem.token_ids = as_matrix(args.token_ids);
  problem.table_rows = static_cast<int>(args.table.shape[0]);
  if (!problem.selection_bias.present() && problem.groups == 1) return {};
  return invalid_argument("%s; with a table nothing is chosen, so it should be left out",
                          problem.groups == 1 ? "selection_bias is given" : "groups is set");
}

// The logits lie in the scratch, before the GEMM's own.
Status run_with_router(const Args& args, RouteProblem& problem, const ng_call& call,
                       ng_plan* report) {
  const Format format = args.x.dtype == NG_FLOAT16 ? formats::kF16 : formats::kBf16;
  GemmProblem gemm;
  gemm.m = problem.tokens;
  gemm.n = problem.cols();
  gemm.k = args.x.shape[1];
  gemm.x = {.codes = as_matrix(args.x), .format = format};
  gemm.w = {.codes = as_matrix(args.weight), .format = format};
  gemm.epilogue.out = problem.logits = scratch_matrix(NG_FLOAT32, gemm.n);

  ng_call unforced = call;
  unforced.kernel = nullptr;
  Unheard unheard(report);
  Dispatch product(kPlainGemm, args.x.device, unforced, unheard.get());
  Dispatch choice(kRoute, args.x.device, call, report);
  NG_TRY(choice.prepare());
  NG_TRY(product.prepare());
  // Each type of problem has its own cache, so both plans last.
  registry::Plan fresh[2];
  const registry::Plan* gemm_plan = nullptr;
  const registry::Plan* plan = nullptr;
  NG_TRY(choice.find_plan(problem, fresh[0], plan));
  NG_TRY(product.find_plan(gemm, fresh[1], gemm_plan));

  const auto place = [&](Arena& arena) {
    problem.logits.data = arena.take(sizeof(float) * gemm.m * problem.logits.row_stride);
    gemm.epilogue.out = problem.logits;
    return arena.take(gemm_plan->config.scratch_bytes);
  };
  Arena sizes(nullptr);
  place(sizes);
  if (report != nullptr) {
    choice.report(*plan, sizes.used());
    return {};
  }
  Launch launch;
  NG_TRY(choice.begin_launch(*plan, sizes.used(), launch));
  Arena arena(launch.scratch);
  launch.scratch = place(arena);
  NG_TRY(run_plan(*gemm_plan, gemm, launch.before_another()));
  return run_plan(*plan, problem, launch);
}

}  // namespace

Status route(const Args& args, const ng_call& call, ng_plan* report) {
  RouteProblem problem;
  int64_t cols = 0;
  NG_TRY(check_input(args, cols));
  NG_TRY(read_counts(args, cols, problem));
  NG_TRY(read_scoring(args, problem));
  NG_TRY(read_groups(args, problem));
  NG_TRY(read_table(args, problem));
  const Argument padding{"padding", args.padding};
  NG_TRY(check_tensor(padding, {NG_ABSENT, NG_UINT8}, 1));
  NG_TRY(check_shape(padding, {problem.tokens}, "one for each row of x"));
  problem.padding = as_matrix(args.padding);
  NG_TRY(check_memory({{"expert_ids", args.expert_ids}, {"expert_weights", args.expert_weights}},
                      {{"x", args.x},
                       {"weight", args.weight},
                       {"bias", args.bias},
                       {"selection_bias", args.selection_bias},
                       {"expert_scale", args.expert_scale},
                       {"table", args.table},
                       {"token_ids", args.token_ids},
                       padding},
                      report != nullptr));
  if (problem.tokens == 0) return dispatch_nothing(kRoute, args.x.device, call, report);
  if (args.weight.dtype != NG_ABSENT) return run_with_router(args, problem, call, report);
  problem.logits = as_matrix(args.x);
  return dispatch(kRoute, problem, args.x.device, call, report);
}

}  // namespace ng::ops
