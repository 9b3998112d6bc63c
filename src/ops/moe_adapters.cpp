#include "ops/moe_adapters.hpp"

#include <algorithm>
#include <cinttypes>

namespace ng::ops {
namespace {

using namespace lora_arguments;

constexpr LoraNames kGateUpNames = NG_LORA_NAMES("gate_up_lora.", "", "a", "b");
constexpr LoraNames kDownNames = NG_LORA_NAMES("down_lora.", "", "a", "b");

// Makes the slots of `problem` pairs, unless the experts share its factor.
Status read_experts(Argument factor, int experts, LoraProblem& problem, bool& is_shared) {
  const ng_tensor& tensor = factor.tensor;
  is_shared = extent(tensor, 1) == 1 && experts != 1;
  if (is_shared) return {};
  if (extent(tensor, 1) != experts) {
    return invalid_argument("%s has %d experts; it should have %d, as the weights have, or 1",
                            factor.name, extent(tensor, 1), experts);
  }
  if (experts > 1) {
    if (extent(tensor, 0) > 1 && stride(tensor, 0) != stride(tensor, 1) * experts) {
      return invalid_argument("%s has a stride of %" PRId64
                              " between slots; it should be %d times "
                              "the %" PRId64 " between experts",
                              factor.name, stride(tensor, 0), experts, stride(tensor, 1));
    }
    problem.weights.group_stride = stride(tensor, 1);
  }
  problem.batch.pool_slots *= experts;
  return {};
}

Status check_pool_memory(const ng_expert_lora& pool, const LoraNames& names,
                         const ng_moe_args& args, bool planning) {
  ng_lora whole{pool.a, pool.b, pool.scalings, {}, {}};
  whole.batch.ranks = pool.ranks;
  return check_lora_memory(whole, names, {"expert_ids", args.expert_ids}, {{"out", args.out}},
                           planning);
}

Indices in_scratch(const int32_t* entries, int skipped = 0) {
  const int32_t* first = entries == nullptr ? nullptr : entries + skipped;
  return {reinterpret_cast<const char*>(first), sizeof(int32_t), true, false};
}

template <class T>
T* take(Arena& arena, int64_t count) {
  return static_cast<T*>(arena.take(sizeof(T) * count));
}

// Room for a GEMM's input in 16 bits, or nothing if its own is that already.
ExpertProduct unquantised(const ExpertsProblem& layer, const ExpertProduct& product, Arena& arena) {
  if (product.scaling == Scaling::kNone) return {};
  const int64_t pitch = round_up(int64_t{product.k}, kScaleBlock);
  return {.k = product.k,
          .codes = {take<uint16_t>(arena, layer.slots() * pitch), layer.inner_dtype, 0, pitch, 1}};
}

const Matrix& input_of(const ExpertProduct& copy, const ExpertProduct& product) {
  return copy.codes.present() ? copy.codes : product.codes;
}

}  // namespace

Status MoeAdapters::read_pool(const ng_expert_lora& given, const LoraNames& names,
                              const ExpertsProblem& layer, const GemmProblem& gemm, Pool& pool,
                              PairTables& tables) {
  auto& [update, shares_a, shares_b] = pool;
  NG_TRY(update.read_factors(given.a, given.b, 4, names, layer.slots(), gemm));
  const int count = extent(given.a, 0);
  if (dtype_ != NG_ABSENT && (dtype_ != given.a.dtype || step_.count != count)) {
    return invalid_argument("%s has %d slots of %s; it should have %d of %s, as %s has", names.a,
                            count, dtype_name(given.a.dtype).c_str(), step_.count,
                            dtype_name(dtype_).c_str(), kGateUpNames.a);
  }
  if (int64_t{count} * layer.experts > kMaxExpertPairs) {
    return invalid_argument("%s has %d slots; with %d experts it should have at most %d", names.a,
                            count, layer.experts, kMaxExpertPairs / layer.experts);
  }
  dtype_ = dtype_of(given.a);
  step_.count = count;
  step_.pairs = count * layer.experts;
  step_.segments = std::min(step_.pairs, layer.slots());

  NG_TRY(read_ranks(given.ranks, names, update.shrink.batch));
  update.shrink.batch.segments = step_.segments;
  update.expand.batch = update.shrink.batch;
  NG_TRY(read_slices(given.scalings, {}, names, update.expand));
  tables = {update.shrink.batch.ranks, update.expand.scalings, update.expand.slices};
  NG_TRY(read_experts({names.a, given.a}, layer.experts, update.shrink, shares_a));
  return read_experts({names.b, given.b}, layer.experts, update.expand, shares_b);
}

Status MoeAdapters::read(const ng_moe_args& args, const ExpertsProblem& layer,
                         const GemmProblem& gate_up, const GemmProblem& down, bool planning) {
  const Argument adapters{"adapters", args.adapters};
  NG_TRY(check_tensor(adapters, kIndices, 1));
  NG_TRY(check_shape(adapters, {layer.tokens}, "[T] with the T of x"));
  step_.of_tokens = as_matrix(args.adapters);
  if (args.gate_up_lora.a.dtype != NG_ABSENT) {
    Pool& pool = gate_up_.emplace();
    NG_TRY(read_pool(args.gate_up_lora, kGateUpNames, layer, gate_up, pool, step_.gate_up));
    step_.gate_up.up_scale = layer.up_scale;
    NG_TRY(pool.update.check_slices(kGateUpNames, layer.activation.interleaved));
    const int parts = layer.activation.has_gate() ? 2 : 1;
    if (args.up_scale.dtype != NG_ABSENT && (step_.gate_up.slices != parts || pool.shares_b)) {
      return unsupported(
          "up_scale is given; gate_up_lora should then have up's rows as a slice of their own, "
          "and a b for each expert");
    }
  }
  if (args.down_lora.a.dtype != NG_ABSENT) {
    NG_TRY(read_pool(args.down_lora, kDownNames, layer, down, down_.emplace(), step_.down));
  }
  if (!has_work())
    return invalid_argument("adapters is given; so should gate_up_lora or down_lora be");
  NG_TRY(check_memory({{"out", args.out}}, {{"expert_ids", args.expert_ids}, adapters}, planning));
  NG_TRY(check_pool_memory(args.gate_up_lora, kGateUpNames, args, planning));
  NG_TRY(check_pool_memory(args.down_lora, kDownNames, args, planning));
  if (step_.segments == 0) gate_up_ = down_ = std::nullopt;
  return {};
}

void MoeAdapters::place_pool(Pool& pool, const Matrix& x, PairTables& tables, Arena& arena) const {
  tables.pair_ranks = take<int32_t>(arena, step_.pairs);
  tables.pair_scalings = take<float>(arena, int64_t{step_.pairs} * tables.slices);
  const auto link = [&](LoraBatch& batch, bool is_shared) {
    batch.starts = in_scratch(step_.starts);
    batch.ends = in_scratch(step_.starts, 1);
    batch.slots = in_scratch(is_shared ? step_.segment_adapters : step_.segment_pairs);
    batch.permutation = in_scratch(step_.permutation);
    if (!is_shared) batch.ranks = in_scratch(tables.pair_ranks);
  };
  LoraUpdate& update = pool.update;
  link(update.shrink.batch, pool.shares_a);
  link(update.expand.batch, pool.shares_b);
  if (!pool.shares_b)
    update.expand.scalings = {tables.pair_scalings, NG_FLOAT32, 0, tables.slices, 1};
  update.place(x, arena);
}

void MoeAdapters::place(const ExpertsProblem& layer, Arena& arena) {
  for (int32_t** entries : {&step_.starts, &step_.segment_pairs, &step_.segment_adapters}) {
    *entries = take<int32_t>(arena, step_.segments + 1);
  }
  step_.permutation = take<int32_t>(arena, layer.slots());
  if (gate_up_) {
    step_.inputs = unquantised(layer, layer.gate_up, arena);
    place_pool(*gate_up_, input_of(step_.inputs, layer.gate_up), step_.gate_up, arena);
  }
  if (down_) {
    activated_ = unquantised(layer, layer.down, arena);
    place_pool(*down_, input_of(activated_, layer.down), step_.down, arena);
  }
}

Status MoeAdapters::plan(int device, const ng_call& call, const ng_plan* report) {
  if (gate_up_) NG_TRY(gate_up_->update.plan(device, call, report));
  return down_ ? down_->update.plan(device, call, report) : Status{};
}

Status MoeAdapters::before_gate_up(const ExpertsProblem& layer, const ExpertSteps& steps,
                                   const Launch& launch) const {
  NG_TRY(steps.pair_up(layer, step_, launch));
  return gate_up_ ? gate_up_->update.launch_shrink(launch) : Status{};
}

Status MoeAdapters::after_gate_up(const ExpertsProblem& layer, const Launch& launch) const {
  return gate_up_ ? gate_up_->update.launch_expand(layer.gate_up.out, launch) : Status{};
}

Status MoeAdapters::before_down(const ExpertsProblem& layer, const ExpertSteps& steps,
                                const Launch& launch) const {
  if (!down_) return {};
  if (activated_.codes.present()) {
    ExpertsProblem wide = layer;
    wide.down = activated_;
    NG_TRY(steps.activate(wide, launch));
  }
  return down_->update.launch_shrink(launch);
}

Status MoeAdapters::after_down(const ExpertsProblem& layer, const Launch& launch) const {
  return down_ ? down_->update.launch_expand(layer.down.out, launch) : Status{};
}

}  // namespace ng::ops
