#include "ops/lora.hpp"

#include <algorithm>
#include <array>

#include "core/lora_key.hpp"
#include "core/tensor_checks.hpp"
#include "ops/dispatch.hpp"
#include "ops/lora_arguments.hpp"

namespace ng::ops {
namespace {

using namespace lora_arguments;

constexpr LoraNames kNames = NG_LORA_NAMES("", "", "weights", "weights");
constexpr ng_tensor kAbsent{};

Matrix by_head(const ng_tensor& tensor) {
  return view_of(tensor, tensor.ndim == 3 ? stride(tensor, 1) : 0, stride(tensor, 0));
}

// What all three have. `input` has an entry for each token.
Status read_pool(Argument input, const ng_tensor& weights, const ng_tensor& out,
                 LoraProblem& problem) {
  problem.batch.tokens = extent(input.tensor, 0);
  problem.batch.pool_slots = extent(weights, 0);
  problem.weights = by_slot(weights);
  problem.out = by_head(out);
  problem.columns = extent(weights, -2);
  problem.depth = extent(weights, -1);
  return check_row_count(input.name, int64_t{problem.batch.tokens} * problem.heads);
}

// What the shrink and the expand have.
template <class Args>
Status read_product(const Args& args, LoraProblem& problem) {
  const int ndim = args.x.ndim == 3 ? 3 : 2;
  const bool per_head = ndim == 3 && args.weights.ndim == 4;
  NG_TRY(check_tensor({"x", args.x}, kValues, ndim));
  NG_TRY(check_tensor({"weights", args.weights}, {dtype_of(args.x)}, per_head ? 4 : 3));
  NG_TRY(check_tensor({"out", args.out}, {dtype_of(args.x)}, ndim));
  if (args.slices < 1 || args.slices > kMaxLoraSlices) {
    return invalid_argument("slices is %d; it should be from 1 to %d", args.slices, kMaxLoraSlices);
  }
  problem.x = by_head(args.x);
  problem.heads = ndim == 3 ? extent(args.x, 1) : 1;
  problem.slices = args.slices;
  NG_TRY(read_pool({"x", args.x}, args.weights, args.out, problem));
  if (!per_head) return {};
  problem.head_stride = stride(args.weights, 1);
  return check_shape({"weights", args.weights},
                     {problem.batch.pool_slots, problem.heads, problem.columns, problem.depth},
                     "[L, H, ...] with the H of x");
}

Status check_rows(Argument argument, const LoraProblem& problem, int64_t width,
                  const char* meaning) {
  const int tokens = problem.batch.tokens;
  return argument.tensor.ndim == 3 ? check_shape(argument, {tokens, problem.heads, width}, meaning)
                                   : check_shape(argument, {tokens, width}, meaning);
}

// `others` are the operation's inputs beside `input`, the weights and the batch.
template <class Args>
Status finish(const char* operation, const Args& args, Argument input,
              const std::array<Argument, 2>& others, LoraProblem& problem, const ng_call& call,
              ng_plan* report) {
  const ng_lora_batch& batch = args.batch;
  NG_TRY(read_batch(batch, kNames, problem.batch));
  NG_TRY(check_memory({{"out", args.out}},
                      {input,
                       {"weights", args.weights},
                       others[0],
                       others[1],
                       {"starts", batch.starts},
                       {"lengths", batch.lengths},
                       {"slots", batch.slots},
                       {"ranks", batch.ranks},
                       {"permutation", batch.permutation}},
                      report != nullptr));
  const int device = input.tensor.device;
  // Without segments, the look-up still clears its output.
  const bool idle =
      std::min(problem.batch.segments, problem.batch.pool_slots) == 0 && !problem.ids.present;
  if (idle || std::min({problem.batch.tokens, problem.batch.max_rank, problem.heads,
                        problem.columns}) == 0) {
    return dispatch_nothing(operation, device, call, report);
  }
  return dispatch(operation, problem, device, call, report);
}

}  // namespace

Status lora_shrink(const ng_lora_shrink_args& args, const ng_call& call, ng_plan* report) {
  LoraProblem problem;
  NG_TRY(read_product(args, problem));
  if (problem.columns % args.slices != 0) {
    return invalid_argument("weights has %d rows; that should be a multiple of the %d slices",
                            problem.columns, args.slices);
  }
  problem.batch.max_rank = problem.columns / args.slices;
  NG_TRY(check_rows({"x", args.x}, problem, problem.depth, "[S, ..., K] with the K of weights"));
  NG_TRY(check_rows({"out", args.out}, problem, problem.columns, "[S, ..., slices * R]"));
  return finish(kLoraShrink, args, {"x", args.x}, {{{"", kAbsent}, {"", kAbsent}}}, problem, call,
                report);
}

Status lora_expand(const ng_lora_expand_args& args, const ng_call& call, ng_plan* report) {
  LoraProblem problem;
  NG_TRY(read_product(args, problem));
  problem.batch.max_rank = problem.depth;
  NG_TRY(read_slices(args.scalings, args.offsets, kNames, problem));
  NG_TRY(check_rows({"x", args.x}, problem, int64_t{args.slices} * problem.depth,
                    "[S, ..., slices * R] with the R of weights"));
  NG_TRY(check_at_least({"out", args.out}, -1, problem.columns, "one for each row of weights"));
  NG_TRY(check_rows({"out", args.out}, problem, extent(args.out, -1), "a row for each of x"));
  return finish(kLoraExpand, args, {"x", args.x},
                {{{"scalings", args.scalings}, {"offsets", args.offsets}}}, problem, call, report);
}

Status lora_lookup(const ng_lora_lookup_args& args, const ng_call& call, ng_plan* report) {
  const Argument extra{"extra", args.extra};
  NG_TRY(check_indices({"ids", args.ids}, kIndices, 0, ""));
  NG_TRY(check_tensor({"weights", args.weights}, kValues, 3));
  NG_TRY(check_tensor(extra, {NG_ABSENT, dtype_of(args.weights)}, 3));
  NG_TRY(check_tensor({"out", args.out}, {dtype_of(args.weights)}, 2));
  if (args.vocabulary < 0) {
    return invalid_argument("vocabulary is %d; it should be 0 or more", args.vocabulary);
  }
  LoraProblem problem;
  NG_TRY(read_pool({"ids", args.ids}, args.weights, args.out, problem));
  NG_TRY(check_rows({"out", args.out}, problem, problem.columns, "[S, R]"));
  NG_TRY(check_at_least(extra, 0, problem.batch.pool_slots, "one for each slot of weights"));
  NG_TRY(check_at_least(extra, -1, problem.columns, "the pool's rank"));
  problem.batch.max_rank = problem.columns;
  problem.ids = as_indices(args.ids);
  problem.vocabulary = args.vocabulary;
  problem.clamp_ids = args.clamp_ids != 0;
  if (extra.present()) {
    problem.extra = by_slot(args.extra);
    problem.added_tokens = extent(args.extra, 1);
  }
  return finish(kLoraLookup, args, {"ids", args.ids}, {{extra, {"", kAbsent}}}, problem, call,
                report);
}

}  // namespace ng::ops
