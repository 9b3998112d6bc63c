#include "ops/lora_update.hpp"

#include <algorithm>
#include <cinttypes>

#include "core/lora_key.hpp"
#include "ops/dispatch.hpp"

namespace ng::ops {
namespace {

using namespace lora_arguments;

Status check_extent(Argument factor, int dim, const char* what, int64_t wanted, const char* why) {
  if (extent(factor.tensor, dim) == wanted) return {};
  return invalid_argument("%s has %d %s; it should have %" PRId64 ", %s", factor.name,
                          extent(factor.tensor, dim), what, wanted, why);
}

void take_factor(const ng_tensor& factor, int rows, int rank, int slices, LoraProblem& problem) {
  problem.batch.tokens = rows;
  problem.batch.pool_slots = extent(factor, 0);
  problem.batch.max_rank = rank;
  problem.weights = by_slot(factor);
  problem.columns = extent(factor, -2);
  problem.depth = extent(factor, -1);
  problem.slices = slices;
}

// The promise of constant weights is the GEMM's alone.
Launch of_adapters(Launch launch) {
  launch.target.options.constant_weights = false;
  launch.gemm_us = 0;
  return launch;
}

}  // namespace

Status LoraUpdate::read_factors(const ng_tensor& a, const ng_tensor& b, int ndim,
                                const LoraNames& names, int64_t rows, const GemmProblem& gemm) {
  NG_TRY(check_tensor({names.a, a}, kValues, ndim));
  NG_TRY(check_tensor({names.b, b}, {dtype_of(a)}, ndim));
  NG_TRY(check_extent({names.a, a}, -1, "columns", gemm.k, "the K of the weights"));
  NG_TRY(check_extent({names.b, b}, -2, "rows", gemm.n, "one for each row of the weights"));
  NG_TRY(check_extent({names.b, b}, 0, "slots", extent(a, 0), "as the other factor has"));
  NG_TRY(check_row_count("with adapters, the GEMM", rows));
  const int rank = extent(b, -1);
  const int slices = extent(a, -2) / std::max(rank, 1);
  if (slices < 1 || slices > kMaxLoraSlices || slices * rank != extent(a, -2)) {
    return invalid_argument("%s has %d rows; it should have 1 to %d times the %d columns of %s",
                            names.a, extent(a, -2), kMaxLoraSlices, rank, names.b);
  }
  take_factor(a, static_cast<int>(rows), rank, slices, shrink);
  take_factor(b, static_cast<int>(rows), rank, slices, expand);
  return {};
}

Status LoraUpdate::read(const ng_lora& given, const LoraNames& names, const GemmProblem& gemm) {
  NG_TRY(read_factors(given.a, given.b, 3, names, gemm.m, gemm));
  NG_TRY(read_batch(given.batch, names, shrink.batch));
  expand.batch = shrink.batch;
  return read_slices(given.scalings, given.offsets, names, expand);
}

Status LoraUpdate::check_slices(const LoraNames& names, bool is_interleaved) const {
  if (!is_interleaved || shrink.slices == 1) return {};
  return invalid_argument(
      "%s has %d slices; with an interleaved activation it should have one, "
      "and %s its rows in the weights' order",
      names.a, shrink.slices, names.b);
}

bool LoraUpdate::has_work() const {
  const LoraBatch& batch = shrink.batch;
  return std::min({batch.tokens, batch.segments, batch.pool_slots, shrink.depth, expand.columns}) >
         0;
}

void LoraUpdate::place(const Matrix& x, Arena& arena) {
  constexpr int kChunk = 8;  // The expand's quickest loads.
  const int64_t pitch = round_up(int64_t{shrink.columns}, kChunk);
  shrink.x = x;
  shrink.out = {arena.take(shrink.batch.tokens * pitch * element_bytes(x.dtype)), x.dtype, 0, pitch,
                1};
  expand.x = shrink.out;
}

Status LoraUpdate::plan(int device, const ng_call& call, const ng_plan* report) {
  const ng_call free = unforced(call);
  Unheard unheard(report);
  const auto plan_one = [&](const char* operation, const LoraProblem& problem,
                            registry::Plan& plan) -> Status {
    Dispatch dispatch(operation, device, free, unheard.get());
    NG_TRY(dispatch.prepare());
    return dispatch.copy_plan(problem, plan);
  };
  NG_TRY(plan_one(kLoraShrink, shrink, shrink_plan_));
  return plan_one(kLoraExpand, expand, expand_plan_);
}

Status LoraUpdate::launch_shrink(const Launch& launch) const {
  return run_plan(shrink_plan_, shrink, of_adapters(launch).before_another());
}

Status LoraUpdate::launch_expand(const Matrix& out, const Launch& launch) const {
  LoraProblem problem = expand;
  problem.out = out;
  return run_plan(expand_plan_, problem, of_adapters(launch));
}

Status check_lora_memory(const ng_lora& given, const LoraNames& names, Argument first,
                         std::initializer_list<Argument> outputs, bool planning) {
  if (given.a.dtype == NG_ABSENT) return {};
  const ng_lora_batch& batch = given.batch;
  return check_memory(outputs,
                      {first,
                       {names.a, given.a},
                       {names.b, given.b},
                       {names.scalings, given.scalings},
                       {names.offsets, given.offsets},
                       {names.starts, batch.starts},
                       {names.lengths, batch.lengths},
                       {names.slots, batch.slots},
                       {names.ranks, batch.ranks},
                       {names.permutation, batch.permutation}},
                      planning);
}

}  // namespace ng::ops
