#include "ops/linear.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>

#include "core/gemm_key.hpp"
#include "core/nvfp4_problem.hpp"
#include "core/quant_key.hpp"
#include "ops/arena.hpp"
#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"
#include "ops/quantize_fp8.hpp"

namespace ng::ops {
namespace {

using Args = ng_linear_args;

constexpr OperandNames kWeightNames = NG_OPERAND_NAMES("w");
constexpr std::array kActivationNames{
    "the default",        "16-bit", "FP8 with a scale per group", "FP8 with a scale per token",
    "FP8 with one scale", "NVFP4"};

ng_activations default_activations(const Format& w, bool has_input_scale) {
  if (w.element != Element::kE4m3) {
    return has_input_scale && w == formats::kNvfp4 ? NG_ACTIVATIONS_NVFP4 : NG_ACTIVATIONS_16BIT;
  }
  if (has_input_scale) return NG_ACTIVATIONS_FP8_TENSOR;
  return w.scales_sum() ? NG_ACTIVATIONS_FP8_TOKEN : NG_ACTIVATIONS_FP8_GROUP;
}

bool suits(ng_activations activations, const Format& w) {
  if (activations == NG_ACTIVATIONS_NVFP4) return w == formats::kNvfp4;
  if (w.element != Element::kE4m3) return activations == NG_ACTIVATIONS_16BIT;
  return activations == NG_ACTIVATIONS_FP8_GROUP ? !w.scales_sum()
                                                 : activations != NG_ACTIVATIONS_16BIT;
}

Status read_activations(const Args& args, const Format& w, ng_activations& activations) {
  if (args.activations < NG_ACTIVATIONS_DEFAULT || args.activations > NG_ACTIVATIONS_NVFP4) {
    return invalid_argument("activations is %d; it should be an ng_activations, from 0 to %d",
                            args.activations, NG_ACTIVATIONS_NVFP4);
  }
  const Argument scale{"input_scale", args.input_scale};
  NG_TRY(check_any_rank(scale, {NG_ABSENT, NG_FLOAT32}));
  if (scale.present() && element_count(scale.tensor) != 1) {
    return invalid_argument("input_scale has %" PRId64 " elements; it should have 1",
                            element_count(scale.tensor));
  }
  const ng_activations usual = default_activations(w, scale.present());
  activations = args.activations == 0 ? usual : static_cast<ng_activations>(args.activations);
  const char* name = kActivationNames[activations];
  if (!suits(activations, w)) {
    return unsupported("activations is %s, which %s weights do not meet; by default it is %s", name,
                       format_name(w), kActivationNames[usual]);
  }
  const bool is_nvfp4 = activations == NG_ACTIVATIONS_NVFP4;
  if (is_nvfp4 && !scale.present()) {
    return invalid_argument("input_scale is absent; NVFP4 activations need it as a global scale");
  }
  if (!is_nvfp4 && activations != NG_ACTIVATIONS_FP8_TENSOR && scale.present()) {
    return invalid_argument("input_scale is given; it should be absent when activations are %s",
                            name);
  }
  if (args.pow2_scales != 0 && (activations == NG_ACTIVATIONS_16BIT || scale.present())) {
    return invalid_argument("pow2_scales is set; it should be so only where FP8 scales are found");
  }
  return {};
}

// The format in which the GEMM reads x.
Status read_input_format(const Args& args, ng_activations activations, GemmProblem& gemm) {
  gemm.x.format = pairing_of(gemm.w.format).x;
  if (activations == NG_ACTIVATIONS_NVFP4) gemm.x.format = formats::kNvfp4;
  if (activations != NG_ACTIVATIONS_16BIT) return {};
  gemm.x.format = args.x.dtype == NG_FLOAT16 ? formats::kF16 : formats::kBf16;
  return check_tensor({"x", args.x}, {NG_FLOAT16, NG_BFLOAT16}, 2);
}

Status check_arguments(const Args& args, bool planning, ng_activations& activations,
                       GemmProblem& gemm) {
  const Argument x{"x", args.x};
  OperandReader w(args.w, kWeightNames);
  NG_TRY(check_tensor(x, kFloats, 2));
  NG_TRY(w.read_codes({2, 2}, gemm.w));
  gemm.m = args.x.shape[0];
  gemm.n = w.extents().rows;
  gemm.k = args.x.shape[1];
  NG_TRY(w.check_extents({.rows = gemm.n, .k = gemm.k}, "N rows with the K of x"));
  NG_TRY(w.read_scales(true, gemm.w, gemm.epilogue.w_global));
  NG_TRY(read_activations(args, gemm.w.format, activations));
  NG_TRY(read_input_format(args, activations, gemm));
  NG_TRY(read_outputs(args.bias, args.addend, args.out, {.rows = gemm.m, .k = gemm.k}, w.extents(),
                      gemm.epilogue));
  return check_memory({{"out", args.out}},
                      {x,
                       w.codes(),
                       w.scale(),
                       w.global_scale(),
                       {"input_scale", args.input_scale},
                       {"bias", args.bias},
                       unless_in_place({"addend", args.addend}, args.out)},
                      planning);
}

// Rows start on cache lines, so TMA takes them whatever K is.
int64_t code_pitch(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), 128); }

// The quantiser's problem, and the operand that it makes for the GEMM. Both lie in the scratch once
// they are placed, and until then are as good for planning.
class Fp8Input {
 public:
  static constexpr const char* kOperation = kQuantizeFp8;

  Fp8Input(const Args& args, ng_activations activations, const GemmProblem& gemm) {
    problem_.rows = gemm.m;
    problem_.cols = gemm.k;
    problem_.values = as_matrix(args.x);
    problem_.codes = {nullptr, NG_FLOAT8_E4M3, 0, code_pitch(gemm.k), 1};
    problem_.scale = {args.input_scale.data, NG_FLOAT32};
    problem_.pow2_scales = args.pow2_scales != 0;
    problem_.granularity = NG_PER_TENSOR;
    if (args.input_scale.dtype != NG_ABSENT) problem_.rule = NG_SCALE_GIVEN;
    if (activations == NG_ACTIVATIONS_FP8_TOKEN) {
      problem_.granularity = NG_PER_ROW;
      problem_.scale.row_stride = 1;
      scale_count_ = gemm.m;
    } else if (activations == NG_ACTIVATIONS_FP8_GROUP) {
      const int width = gemm.x.format.scale_cols;
      problem_.granularity = NG_PER_GROUP;
      problem_.block_shift = std::countr_zero(static_cast<unsigned>(width));
      // The Hopper loops copy the scales of four neighbouring tokens at once.
      problem_.scale.row_stride = 1;
      problem_.scale.col_stride = round_up(gemm.m, 4);
      scale_count_ = problem_.scale.col_stride * ceil_div(gemm.k, width);
    }
    code_bytes_ = gemm.m * problem_.codes.row_stride;
    join_dense_rows(problem_);
  }

  const QuantProblem& problem() const { return problem_; }
  bool is_idle() const { return writes_nothing(problem_); }

  void place(Arena& arena, GemmProblem& gemm) {
    problem_.codes.data = arena.take(code_bytes_);
    if (problem_.rule != NG_SCALE_GIVEN) {
      problem_.scale.data = arena.take(sizeof(float) * scale_count_);
    }
    gemm.x.codes = problem_.codes;
    gemm.x.scales = problem_.scale;
    if (gemm.x.format.scales_sum()) gemm.x.scales.col_stride = 1;
  }

 private:
  QuantProblem problem_;
  int64_t code_bytes_ = 0;
  int64_t scale_count_ = 1;
};

class Nvfp4Input {
 public:
  static constexpr const char* kOperation = kQuantizeNvfp4;

  Nvfp4Input(const Args& args, const GemmProblem& gemm)
      : problem_{.rows = gemm.m,
                 .blocks = gemm.k / kNvfp4Block,
                 .values = as_matrix(args.x),
                 .codes = {nullptr, NG_UINT8, 0, code_pitch(gemm.k / 2), 1},
                 .global_scale = {args.input_scale.data, NG_FLOAT32},
                 .layout = ScaleLayout::k128x4} {
    problem_.scale = {nullptr, NG_UINT8, 0, problem_.visited_blocks(), 1};
  }

  const Nvfp4Problem& problem() const { return problem_; }
  bool is_idle() const { return problem_.blocks == 0; }

  void place(Arena& arena, GemmProblem& gemm) {
    problem_.codes.data = arena.take(problem_.rows * problem_.codes.row_stride);
    problem_.scale.data = arena.take(problem_.visited_rows() * problem_.visited_blocks());
    gemm.x.codes = problem_.codes;
    gemm.x.scales = problem_.scale;
    gemm.x.scale_layout = problem_.layout;
    gemm.epilogue.x_global = {static_cast<const float*>(problem_.global_scale.data)};
  }

 private:
  Nvfp4Problem problem_;
};

template <class Input>
Status quantize_and_multiply(Input input, const char* operation, GemmProblem& gemm, int device,
                             const ng_call& call, ng_plan* report) {
  Arena sizes(nullptr);
  input.place(sizes, gemm);
  if (input.is_idle()) {
    // K is 0, so the GEMM reads nothing that the scratch would hold.
    return dispatch(operation, gemm, device, call, report);
  }

  // The caller forces, and hears of, the GEMM's kernels only.
  ng_call unforced = call;
  unforced.kernel = nullptr;
  Unheard unheard(report);
  Dispatch quantizer(Input::kOperation, device, unforced, unheard.get());
  Dispatch product(operation, device, call, report);
  NG_TRY(quantizer.prepare());
  NG_TRY(product.prepare());
  product.follow_own_kernel();
  registry::Plan fresh[2];
  const registry::Plan* first = nullptr;
  const registry::Plan* second = nullptr;
  NG_TRY(product.find_plan(gemm, fresh[1], second));
  NG_TRY(quantizer.find_plan(input.problem(), fresh[0], first));

  // The two kernels' own scratch is dead between them.
  const size_t own_bytes = std::max(first->config.scratch_bytes, second->config.scratch_bytes);
  sizes.take(own_bytes);
  if (report != nullptr) {
    product.report(*second, sizes.used());
    return {};
  }
  Launch launch;
  NG_TRY(product.begin_launch(*second, sizes.used(), launch));
  Arena arena(launch.scratch);
  input.place(arena, gemm);
  launch.scratch = arena.take(own_bytes);
  Launch earlier = launch.before_another();
  earlier.target.options.constant_weights = false;  // Only the GEMM has that promise.
  NG_TRY(run_plan(*first, input.problem(), earlier));
  launch.gemm_us = second->config.estimated_us;
  return run_plan(*second, gemm, launch);
}

}  // namespace

Status linear(const Args& args, const ng_call& call, ng_plan* report) {
  GemmProblem gemm;
  ng_activations activations = NG_ACTIVATIONS_DEFAULT;
  NG_TRY(check_arguments(args, report != nullptr, activations, gemm));
  const char* operation = nullptr;
  NG_TRY(find_pairing(gemm.x.format, gemm.w.format, operation));

  const int device = args.x.device;
  if (gemm.m == 0 || gemm.n == 0) return dispatch_nothing(operation, device, call, report);
  if (activations == NG_ACTIVATIONS_16BIT) {
    gemm.x.codes = as_matrix(args.x);
    return dispatch(operation, gemm, device, call, report);
  }
  if (activations == NG_ACTIVATIONS_NVFP4) {
    return quantize_and_multiply(Nvfp4Input(args, gemm), operation, gemm, device, call, report);
  }
  return quantize_and_multiply(Fp8Input(args, activations, gemm), operation, gemm, device, call,
                               report);
}

}  // namespace ng::ops
