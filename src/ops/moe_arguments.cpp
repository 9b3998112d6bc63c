// From the expert layer's arguments to a MoeLayer.
#include <algorithm>
#include <bit>
#include <cinttypes>
#include <utility>

#include "ops/input_format.hpp"
#include "ops/matmul.hpp"
#include "ops/moe_layer.hpp"
#include "ops/prologue.hpp"

namespace ng::ops {
namespace {

using Args = ng_moe_args;

// Keeps every size in scratch far from overflowing.
constexpr int64_t kMaxActivations = int64_t{1} << 48;

// The arguments of one of the two GEMMs.
struct Stage {
  OperandReader w;
  Argument bias;
  Argument input_scale;
  GemmProblem& gemm;
  ExpertProduct& product;
  ng_activations activations = NG_ACTIVATIONS_DEFAULT;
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

Status read_codes(const Args& args, Stage& stage) {
  GemmProblem& gemm = stage.gemm;
  NG_TRY(stage.w.read_codes({3, 3}, gemm.w));
  gemm.n = stage.w.extents().rows;
  gemm.k = stage.w.extents().k;
  stage.product.k = static_cast<int>(gemm.k);
  return take_groups(stage.w, args.expected_rows, gemm.grouping);
}

Status read_bias(Stage& stage) {
  NG_TRY(check_tensor(stage.bias, kOptionalFloats, 2));
  if (!stage.bias.present()) return {};
  NG_TRY(check_shape(stage.bias, {stage.gemm.grouping.groups, stage.gemm.n},
                     "one for each row of each expert's weights"));
  Matrix& bias = stage.gemm.epilogue.bias;
  bias = as_matrix(stage.bias.tensor);
  bias.group_stride = std::exchange(bias.row_stride, 0);
  return {};
}

Status read_input(const Args& args, Stage& stage) {
  ExpertProduct& product = stage.product;
  NG_TRY(read_group_factors(stage.input_scale, stage.gemm.grouping.groups, product.given_scale));
  product.pow2_scales = args.pow2_scales != 0;
  NG_TRY(read_activations({args.activations, stage.input_scale, product.pow2_scales},
                          stage.gemm.w.format, stage.activations));
  if (stage.activations == NG_ACTIVATIONS_NVFP4) {
    return unsupported("%s is given; NVFP4 experts take 16-bit activations, so it should be absent",
                       stage.input_scale.name);
  }
  if (stage.activations == NG_ACTIVATIONS_FP8_GROUP) {
    product.scaling = Scaling::kGroup;
  } else if (stage.activations != NG_ACTIVATIONS_16BIT) {
    product.scaling = stage.input_scale.present() ? Scaling::kGiven : Scaling::kRow;
  }
  return {};
}

bool meets(const Stage& stage, const Format& plain) {
  return stage.product.scaling != Scaling::kNone ||
         std::ranges::any_of(kPairings, [&](const Pairing& pairing) {
           return pairing.w == stage.gemm.w.format && pairing.x == plain;
         });
}

// The 16-bit format between the steps. It is FP16 only where a GEMM or adapters read it, since BF16
// cannot overflow.
Status find_inner_format(const Args& args, const Stage& first, const Stage& second,
                         ng_dtype of_adapters, Format& inner) {
  const bool is_read =
      first.product.scaling == Scaling::kNone || second.product.scaling == Scaling::kNone;
  const auto serves = [&](const Format& plain) {
    return meets(first, plain) && meets(second, plain);
  };
  if (of_adapters != NG_ABSENT) {
    inner = of_adapters == NG_FLOAT16 ? formats::kF16 : formats::kBf16;
    if (serves(inner)) return {};
    return unsupported("the adapters are %s; w_gate_up, in %s, and w_down, in %s, should meet that",
                       dtype_name(of_adapters).c_str(), format_name(first.gemm.w.format),
                       format_name(second.gemm.w.format));
  }
  const bool is_f16 = is_read && args.x.dtype == NG_FLOAT16 && serves(formats::kF16);
  inner = is_f16 || !serves(formats::kBf16) ? formats::kF16 : formats::kBf16;
  if (serves(inner)) return {};
  return unsupported("w_gate_up is %s and w_down is %s; they should meet one 16-bit dtype",
                     format_name(first.gemm.w.format), format_name(second.gemm.w.format));
}

Status pair_input(const Format& inner, Stage& stage, const char*& operation) {
  Format& x = stage.gemm.x.format;
  x = input_format(stage.activations, stage.gemm.w.format, inner);
  if (stage.product.scaling == Scaling::kGroup) {
    stage.product.group_shift = std::countr_zero(static_cast<unsigned>(x.scale_cols));
  }
  return find_pairing(x, stage.gemm.w.format, operation);
}

Status check_tokens(const Args& args) {
  const Argument ids{"expert_ids", args.expert_ids};
  const Argument weights{"expert_weights", args.expert_weights};
  const Argument addend{"addend", args.addend};
  const Argument out{"out", args.out};
  NG_TRY(check_tensor({"x", args.x}, kFloats, 2));
  NG_TRY(check_tensor(ids, kIndices, 2));
  NG_TRY(check_tensor(weights, kFloats, 2));
  NG_TRY(check_tensor({"expert_map", args.expert_map}, {NG_ABSENT, NG_INT32, NG_INT64}, 1));
  NG_TRY(check_tensor(addend, kOptionalFloats, 2));
  NG_TRY(check_tensor(out, kFloats, 2));
  const int64_t tokens = args.x.shape[0];
  const int64_t top_k = args.expert_ids.shape[1];
  NG_TRY(check_shape(ids, {tokens, top_k}, "[T, top_k] with the T of x"));
  NG_TRY(check_shape(weights, {tokens, top_k}, "the shape of expert_ids"));
  NG_TRY(check_shape(addend, {tokens, args.x.shape[1]}, "the shape of x"));
  return check_shape(out, {tokens, args.x.shape[1]}, "the shape of x");
}

Status check_weights(const Args& args, bool has_gate, const Stage& first, const Stage& second) {
  const int64_t hidden = args.x.shape[1];
  const int64_t experts = second.gemm.grouping.groups;
  const int64_t width = second.gemm.k;
  NG_TRY(
      second.w.check_extents({true, experts, hidden, width}, "[E, H, I] elements with the H of x"));
  NG_TRY(first.w.check_extents({true, experts, has_gate ? 2 * width : width, hidden},
                               has_gate
                                   ? "[E, 2I, H] elements for w_down of [E, H, I]"
                                   : "[E, I, H] elements for w_down of [E, H, I] and no gate"));
  return check_extents(args, second.w);
}

// Only the last kernel writes, and it reads each element of the addend first.
Status check_layer_memory(const Args& args, const Stage& first, const Stage& second,
                          bool planning) {
  const Argument x{"x", args.x};
  const Argument ids{"expert_ids", args.expert_ids};
  return check_memory({{"out", args.out}},
                      {same_elements(args.out, args.x) ? ids : x,
                       ids,
                       {"expert_weights", args.expert_weights},
                       {"expert_map", args.expert_map},
                       first.w.codes(),
                       first.w.scale(),
                       first.w.global_scale(),
                       first.w.zero_point(),
                       first.bias,
                       first.input_scale,
                       second.w.codes(),
                       second.w.scale(),
                       second.w.global_scale(),
                       second.w.zero_point(),
                       second.bias,
                       second.input_scale,
                       {"up_scale", args.up_scale},
                       unless_in_place({"addend", args.addend}, args.out)},
                      planning);
}

void take_tokens(const Args& args, ExpertsProblem& problem) {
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
  problem.weighs_input = args.weigh_input != 0;
  problem.addend = as_matrix(args.addend);
}

}  // namespace

Status read_moe(const MoeForm& form, const Args& args, bool planning, MoeLayer& layer) {
  ExpertsProblem& problem = layer.problem;
  Stage first{{args.w_gate_up, form.gate_up},
              {"gate_up_bias", args.gate_up_bias},
              {"gate_up_input_scale", args.gate_up_input_scale},
              layer.gate_up,
              problem.gate_up};
  Stage second{{args.w_down, form.down},
               {"down_bias", args.down_bias},
               {"down_input_scale", args.down_input_scale},
               layer.down,
               problem.down};
  ng_activation activation = args.activation;
  if (activation.function == NG_FUNCTION_NONE) activation.function = NG_FUNCTION_SWIGLU;
  NG_TRY(read_activation(activation, problem.activation));
  NG_TRY(check_tokens(args));
  NG_TRY(read_codes(args, first));
  NG_TRY(read_codes(args, second));
  NG_TRY(check_weights(args, problem.activation.has_gate(), first, second));
  for (Stage* stage : {&first, &second}) {
    NG_TRY(stage->w.read_scales(true, stage->gemm.w, stage->gemm.epilogue.w_global));
    NG_TRY(read_bias(*stage));
    NG_TRY(read_input(args, *stage));
  }
  take_tokens(args, problem);
  NG_TRY(read_group_factors({"up_scale", args.up_scale}, problem.experts, problem.up_scale));
  NG_TRY(check_layer_memory(args, first, second, planning));
  ng_dtype of_adapters = NG_ABSENT;
  if (args.adapters.dtype != NG_ABSENT || args.gate_up_lora.a.dtype != NG_ABSENT ||
      args.down_lora.a.dtype != NG_ABSENT) {
    MoeAdapters& adapters = layer.adapters.emplace();
    NG_TRY(adapters.read(args, problem, layer.gate_up, layer.down, planning));
    of_adapters = adapters.dtype();
    if (!adapters.has_work()) layer.adapters.reset();
  }

  Format inner;
  NG_TRY(find_inner_format(args, first, second, of_adapters, inner));
  problem.inner_dtype = inner.dtype();
  layer.device = args.x.device;
  NG_TRY(pair_input(inner, first, layer.gate_up_operation));
  return pair_input(inner, second, layer.down_operation);
}

}  // namespace ng::ops
