#include "ops/linear.hpp"

#include <cinttypes>
#include <optional>

#include "ops/input_format.hpp"
#include "ops/layer.hpp"
#include "ops/matmul.hpp"
#include "ops/prologue.hpp"

namespace ng::ops {
namespace {

using Args = ng_linear_args;

// What messages call a layer's arguments.
struct Names {
  const char* x;
  OperandNames w;
  const char* input_scale;
  const char* bias;
  LoraNames lora;
};

constexpr Names kLinearNames{"x", NG_OPERAND_NAMES("w"), "input_scale", "bias",
                             NG_LORA_NAMES("lora.", "batch.", "a", "b")};
constexpr Names kGateUpNames{"x", NG_OPERAND_NAMES("w_gate_up"), "gate_up_input_scale",
                             "gate_up_bias", NG_LORA_NAMES("gate_up_lora.", "batch.", "a", "b")};
constexpr Names kDownNames{"the result of w_gate_up", NG_OPERAND_NAMES("w_down"),
                           "down_input_scale", "down_bias",
                           NG_LORA_NAMES("down_lora.", "batch.", "a", "b")};

Status read_input(const Args& args, const char* scale_name, bool has_step, GemmProblem& gemm,
                  ng_activations& activations) {
  const Argument scale{scale_name, args.input_scale};
  NG_TRY(check_any_rank(scale, {NG_ABSENT, NG_FLOAT32}));
  if (scale.present() && element_count(scale.tensor) != 1) {
    return invalid_argument("%s has %" PRId64 " elements; it should have 1", scale_name,
                            element_count(scale.tensor));
  }
  const Format& w = gemm.w.format;
  NG_TRY(read_activations({args.activations, scale, args.pow2_scales != 0}, w, activations));
  const bool is_f16 = args.x.dtype == NG_FLOAT32 ? w == formats::kF16 : args.x.dtype == NG_FLOAT16;
  gemm.x.format = input_format(activations, w, is_f16 ? formats::kF16 : formats::kBf16);
  if (activations != NG_ACTIVATIONS_16BIT || has_step) return {};
  return check_tensor({"x", args.x}, {NG_FLOAT16, NG_BFLOAT16}, 2);
}

// A layer, with the adapters that it points to.
struct Stage {
  std::optional<LoraUpdate> lora;
  std::optional<Layer> layer;

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): read_layer fills it, or fails.
  Layer* get() { return &*layer; }
};

Status read_lora(const Args& args, const Names& names, const GemmProblem& gemm,
                 std::optional<LoraUpdate>& lora) {
  if (args.lora.a.dtype == NG_ABSENT) return {};
  NG_TRY(lora.emplace().read(args.lora, names.lora, gemm));
  for (const auto& [name, tensor] : {Argument{names.x, args.x}, Argument{"out", args.out}}) {
    if (tensor.dtype == args.lora.a.dtype) continue;
    return invalid_argument("%s has dtype %s; with adapters it should be %s, as %s is", name,
                            dtype_name(tensor.dtype).c_str(), dtype_name(args.lora.a.dtype).c_str(),
                            names.lora.a);
  }
  if (!lora->has_work()) lora.reset();
  return {};
}

// Makes all checks but those of memory.
Status read_layer(const Args& args, const Names& names, Stage& stage) {
  PrologueProblem prologue;
  NG_TRY(read_prologue({names.x, args.x}, args.norm, args.activation, prologue));
  GemmProblem gemm;
  OperandReader w(args.w, names.w);
  NG_TRY(w.read_codes({2, 2}, gemm.w));
  gemm.m = prologue.rows;
  gemm.n = w.extents().rows;
  gemm.k = prologue.cols;
  NG_TRY(w.check_extents({.rows = gemm.n, .k = gemm.k},
                         args.activation.function == NG_FUNCTION_NONE
                             ? "N rows with the K of x"
                             : "N rows with the K of the activation's result"));
  NG_TRY(w.read_scales(true, gemm.w, gemm.epilogue.w_global));
  ng_activations activations = NG_ACTIVATIONS_DEFAULT;
  NG_TRY(read_input(args, names.input_scale, prologue.is_present(), gemm, activations));
  NG_TRY(check_tensor({names.bias, args.bias}, kOptionalFloats, 1));
  NG_TRY(check_shape({names.bias, args.bias}, {gemm.n}, "[N]"));
  NG_TRY(read_outputs(args.bias, args.addend, args.out, {.rows = gemm.m, .k = gemm.k}, w.extents(),
                      gemm.epilogue));
  const char* operation = nullptr;
  NG_TRY(find_pairing(gemm.x.format, gemm.w.format, operation));
  NG_TRY(read_lora(args, names, gemm, stage.lora));
  stage.layer.emplace(prologue, gemm, operation,
                      Layer::Input{activations, args.input_scale.dtype != NG_ABSENT,
                                   args.input_scale.data, args.pow2_scales != 0},
                      stage.lora ? &*stage.lora : nullptr);
  return {};
}

// Checks what the call writes against the inputs of one of its layers.
Status check_layer_memory(const Args& args, const Names& names, const NormMemory& norm,
                          const ng_tensor& addend, const ng_tensor& out, bool planning) {
  const OperandReader w(args.w, names.w);
  NG_TRY(
      check_lora_memory(args.lora, names.lora, norm.first(), {{"out", out}, norm.sum}, planning));
  return check_memory({{"out", out}, norm.sum},
                      {norm.first(),
                       norm.weight,
                       norm.residual,
                       w.codes(),
                       w.scale(),
                       w.global_scale(),
                       w.zero_point(),
                       {names.input_scale, args.input_scale},
                       {names.bias, args.bias},
                       unless_in_place({"addend", addend}, out)},
                      planning);
}

// The result of the first layer, which `Layer::run` places.
Status describe_gate_up_result(const ng_mlp_args& args, ng_tensor& result) {
  NG_TRY(check_tensor({"x", args.x}, kFloats, 2));
  OperandReader w(args.w_gate_up, kGateUpNames.w);
  Operand unused;
  NG_TRY(w.read_codes({2, 2}, unused));
  result = args.x;
  result.data = nullptr;
  result.shape[1] = w.extents().rows;
  result.strides[0] =
      scratch_matrix(static_cast<ng_dtype>(args.x.dtype), result.shape[1]).row_stride;
  result.strides[1] = 1;
  return {};
}

Status find_addend(const ng_mlp_args& args, ng_tensor& addend) {
  addend = args.addend;
  if (args.add_input == 0) return {};
  if (addend.dtype != NG_ABSENT) {
    return invalid_argument("addend is given; with add_input it should be absent");
  }
  addend = args.norm.residual_out.dtype == NG_ABSENT ? args.x : args.norm.residual_out;
  NG_TRY(check_tensor({"out", args.out}, kFloats, 2));
  return check_shape({"out", args.out}, {args.x.shape[0], args.x.shape[1]},
                     "that of x, for add_input");
}

}  // namespace

Status linear(const Args& args, const ng_call& call, ng_plan* report) {
  Stage only;
  NG_TRY(read_layer(args, kLinearNames, only));
  NG_TRY(check_layer_memory(args, kLinearNames, {args.x, args.norm}, args.addend, args.out,
                            report != nullptr));
  return Layer::run({only.get()}, args.x.device, call, report);
}

Status mlp(const ng_mlp_args& args, const ng_call& call, ng_plan* report) {
  if (args.activation.function == NG_FUNCTION_NONE) {
    return invalid_argument("the activation is 0, which is none; it should be an ng_function");
  }
  Args gate_up{};
  gate_up.activations = args.activations;
  gate_up.pow2_scales = args.pow2_scales;
  Args down = gate_up;
  gate_up.x = args.x;
  gate_up.norm = args.norm;
  gate_up.w = args.w_gate_up;
  gate_up.input_scale = args.gate_up_input_scale;
  gate_up.bias = args.gate_up_bias;
  gate_up.lora = args.gate_up_lora;
  NG_TRY(describe_gate_up_result(args, gate_up.out));
  down.x = gate_up.out;
  down.activation = args.activation;
  down.w = args.w_down;
  down.input_scale = args.down_input_scale;
  down.bias = args.down_bias;
  down.lora = args.down_lora;
  down.out = args.out;
  NG_TRY(find_addend(args, down.addend));

  Stage first;
  Stage second;
  NG_TRY(read_layer(gate_up, kGateUpNames, first));
  NG_TRY(read_layer(down, kDownNames, second));
  if (first.lora)
    NG_TRY(first.lora->check_slices(kGateUpNames.lora, args.activation.interleaved != 0));
  const NormMemory norm(args.x, args.norm);
  NG_TRY(check_layer_memory(gate_up, kGateUpNames, norm, args.addend, args.out, report != nullptr));
  NG_TRY(check_layer_memory(down, kDownNames, norm, args.addend, args.out, report != nullptr));
  return Layer::run({first.get(), second.get()}, args.x.device, call, report);
}

}  // namespace ng::ops
