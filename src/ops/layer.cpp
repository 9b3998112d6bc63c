#include "ops/layer.hpp"

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "core/gemm_key.hpp"
#include "core/quant_key.hpp"
#include "ops/dispatch.hpp"
#include "ops/quantize_fp8.hpp"
#include "ops/upcoming.hpp"

namespace ng::ops {
namespace {

void* take_rows(Arena& arena, const Matrix& matrix, int64_t rows) {
  return arena.take(rows * matrix.row_stride * element_bytes(matrix.dtype));
}

}  // namespace

Matrix scratch_matrix(ng_dtype dtype, int64_t cols) {
  return {nullptr, dtype, 0, round_up(std::max<int64_t>(cols, 1), 128 / element_bytes(dtype)), 1};
}

Layer::Layer(const PrologueProblem& prologue, const GemmProblem& gemm, const char* operation,
             const Input& input, LoraUpdate* lora)
    : operation_(operation),
      activations_(input.activations),
      prologue_{prologue},
      gemm_{gemm, gemm.m != 0 && gemm.n != 0},
      lora_(lora) {
  PrologueProblem& step = prologue_.problem;
  const bool is_16bit = activations_ == NG_ACTIVATIONS_16BIT;
  step.out = scratch_matrix(is_16bit ? gemm.x.format.dtype() : step.x.dtype, gemm.k);
  if (activations_ == NG_ACTIVATIONS_NVFP4) {
    describe_nvfp4(input);
  } else if (!is_16bit) {
    describe_fp8(input);
  }
  prologue_.is_needed =
      step.is_present() && !step.writes_nothing() && (gemm_.is_needed || step.norm.sum.present());
}

void Layer::describe_fp8(const Input& input) {
  const GemmProblem& gemm = gemm_.problem;
  QuantProblem& problem = fp8_.problem;
  problem.rows = gemm.m;
  problem.cols = gemm.k;
  problem.codes = scratch_matrix(NG_FLOAT8_E4M3, gemm.k);
  problem.scale = {input.scale, NG_FLOAT32};
  problem.pow2_scales = input.pow2_scales;
  problem.granularity = NG_PER_TENSOR;
  if (input.is_static) {
    problem.rule = NG_SCALE_GIVEN;
    scaling_ = Scaling::kGiven;
  } else if (activations_ == NG_ACTIVATIONS_FP8_TOKEN) {
    problem.granularity = NG_PER_ROW;
    problem.scale.row_stride = 1;
    scale_count_ = gemm.m;
    scaling_ = Scaling::kRow;
  } else if (activations_ == NG_ACTIVATIONS_FP8_GROUP) {
    const int width = gemm.x.format.scale_cols;
    problem.granularity = NG_PER_GROUP;
    problem.block_shift = std::countr_zero(static_cast<unsigned>(width));
    // The Hopper loops copy the scales of four neighbouring tokens at once.
    problem.scale.row_stride = 1;
    problem.scale.col_stride = round_up(gemm.m, 4);
    scale_count_ = problem.scale.col_stride * ceil_div(gemm.k, width);
    scaling_ = Scaling::kGroup;
  }

  PrologueProblem& step = prologue_.problem;
  if (step.is_present() && scaling_ != Scaling::kNone && lora_ == nullptr) {
    step.scaling = scaling_;
    step.group_shift = problem.block_shift;
    step.pow2_scales = problem.pow2_scales;
    return;
  }
  problem.values = step.is_present() ? step.out : step.x;
  join_dense_rows(problem);
  fp8_.is_needed = gemm_.is_needed && !writes_nothing(problem);
}

void Layer::describe_nvfp4(const Input& input) {
  const GemmProblem& gemm = gemm_.problem;
  Nvfp4Problem& problem = nvfp4_.problem;
  problem.rows = gemm.m;
  problem.blocks = gemm.k / kNvfp4Block;
  problem.codes = scratch_matrix(NG_UINT8, gemm.k / 2);
  problem.global_scale = {input.scale, NG_FLOAT32};
  problem.layout = ScaleLayout::k128x4;
  problem.scale = {nullptr, NG_UINT8, 0, problem.visited_blocks(), 1};
  nvfp4_.is_needed = gemm_.is_needed && problem.blocks != 0;
}

// Links each kernel's input to the output before it. Without memory, that is as good for planning.
void Layer::place(Arena& arena) {
  PrologueProblem& step = prologue_.problem;
  GemmProblem& gemm = gemm_.problem;
  Matrix values = step.x;
  if (step.is_present() && step.scaling == Scaling::kNone) {
    step.out.data = take_rows(arena, step.out, gemm.m);
    values = step.out;
  }
  if (lora_ != nullptr) lora_->place(values, arena);
  if (makes_own_input_) return;

  if (activations_ == NG_ACTIVATIONS_16BIT) {
    gemm.x.codes = values;
  } else if (activations_ == NG_ACTIVATIONS_NVFP4) {
    Nvfp4Problem& problem = nvfp4_.problem;
    problem.values = values;
    problem.codes.data = take_rows(arena, problem.codes, gemm.m);
    problem.scale.data = arena.take(problem.visited_rows() * problem.visited_blocks());
    gemm.x.codes = problem.codes;
    gemm.x.scales = problem.scale;
    gemm.x.scale_layout = problem.layout;
    gemm.epilogue.x_global = {static_cast<const float*>(problem.global_scale.data)};
  } else {
    QuantProblem& problem = fp8_.problem;
    problem.values = values;
    problem.codes.data = take_rows(arena, problem.codes, gemm.m);
    if (problem.rule != NG_SCALE_GIVEN)
      problem.scale.data = arena.take(sizeof(float) * scale_count_);
    if (step.scaling != Scaling::kNone) {
      step.out = problem.codes;
      step.scale = problem.scale;
    }
    gemm.x.codes = problem.codes;
    gemm.x.scales = problem.scale;
    if (gemm.x.format.scales_sum()) gemm.x.scales.col_stride = 1;
  }
}

// `next` has its place already.
void Layer::place_result(Layer& next, Arena& arena) {
  GemmProblem& gemm = gemm_.problem;
  PrologueProblem& step = next.prologue_.problem;
  if (next.follows_gated_gemm_) {
    gemm.epilogue.out = step.out;
    gemm.gating.scale = step.scale;
    return;
  }
  gemm.epilogue.out.data = take_rows(arena, gemm.epilogue.out, step.rows);
  step.x.data = gemm.epilogue.out.data;
  if (!step.is_present()) next.fp8_.problem.values = step.x;
}

// This layer's GEMM with the next one's activation, and perhaps its quantiser.
registry::FusedForm Layer::gated_form(const Layer& next, bool keeps_quantiser) const {
  const PrologueProblem& step = next.prologue_.problem;
  registry::FusedForm form{gemm_.problem, keeps_quantiser ? 0 : 1};
  GemmProblem& gemm = form.problem;
  gemm.gating = {step.activation, step.x.dtype, keeps_quantiser ? Scaling::kNone : step.scaling,
                 step.pow2_scales, step.scale};
  gemm.epilogue.out = keeps_quantiser ? scratch_matrix(step.x.dtype, step.cols) : step.out;
  const int64_t read = gemm.n * element_bytes(step.x.dtype);
  const int64_t kept = int64_t{step.cols} * (keeps_quantiser ? element_bytes(step.x.dtype)
                                                             : -element_bytes(step.out.dtype));
  form.saved_bytes = static_cast<double>(gemm.m) * static_cast<double>(read - kept);
  return form;
}

Fusion Layer::fusion_with_input() const {
  Fusion fusion = gemm_.problem.fusion == nullptr ? Fusion{} : *gemm_.problem.fusion;
  PrologueProblem& input = fusion.input = prologue_.problem;
  if (follows_gated_gemm_ || (lora_ != nullptr && input.is_present())) {
    input.x = input.out;
    input.norm = {};
    input.activation = {};
  }
  input.scaling = scaling_;
  input.scale = fp8_.problem.scale;
  input.pow2_scales = fp8_.problem.pow2_scales;
  return fusion;
}

// Returns how many there are. A GEMM that gates leaves a scale for each token, or for each 32
// columns, to the next layer. With few tokens it may leave any, since the next GEMM can quantise.
int Layer::list_forms(const Layer* next, const Fusion& fusion, Forms& forms) const {
  const bool has_few_tokens = gemm_.problem.m <= kMostFusedTokens || fusion.experts != nullptr;
  const bool takes_input = has_few_tokens && scaling_ != Scaling::kNone && precedes_gemm();
  int count = 0;
  const auto add_with_input = [&](const registry::FusedForm& form) {
    if (!takes_input) return;
    forms[count] = form;
    forms[count].problem.fusion = &fusion;
    ++forms[count++].saved_launches;
  };
  add_with_input({gemm_.problem});
  if (next == nullptr || !next->prologue_.is_needed) return count;
  if (lora_ != nullptr || next->lora_ != nullptr) return count;
  const PrologueProblem& step = next->prologue_.problem;
  const bool is_quantised = step.scaling != Scaling::kNone;
  if (step.is_norm() || (!is_quantised && step.out.dtype != step.x.dtype)) return count;

  const bool must_leave = step.scaling == Scaling::kRow ||
                          (step.scaling == Scaling::kGroup && 1 << step.group_shift != kScaleBlock);
  forms[count++] = gated_form(*next, must_leave);
  if (!has_few_tokens) return count;
  if (is_quantised && !must_leave) forms[count++] = gated_form(*next, true);
  forms[count - 1].saved_launches = 1;
  add_with_input(forms[count - 1]);
  return count;
}

// The earlier GEMM stores the step's result under `scaling`.
void Layer::leave_step_to_earlier_gemm(Scaling scaling) {
  PrologueProblem& step = prologue_.problem;
  follows_gated_gemm_ = true;
  prologue_.is_needed = false;
  if (scaling == step.scaling) return;
  step.scaling = Scaling::kNone;
  step.out = scratch_matrix(step.x.dtype, step.cols);
  fp8_.is_needed = true;
}

Status Layer::plan_gemm(int device, const ng_call& call, ng_plan* report, Layer* next) {
  if (!gemm_.is_needed) return dispatch_nothing(operation_, device, call, report);
  Dispatch product(operation_, device, call, report);
  NG_TRY(product.prepare());
  if (follows_own_kernel()) product.follow_own_kernel();
  const Fusion fusion = fusion_with_input();
  Forms forms;
  const size_t count = list_forms(next, fusion, forms);
  if (count == 0) return product.copy_plan(gemm_.problem, gemm_.plan);
  NG_TRY(product.copy_plan(registry::GemmForms{gemm_.problem, {forms.data(), count}}, gemm_.plan));
  if (!gemm_.plan.form) return {};

  GemmProblem& chosen = forms[*gemm_.plan.form].problem;
  if (chosen.gating.present() && !gemm_.problem.gating.present()) {
    next->leave_step_to_earlier_gemm(chosen.gating.scaling);
  }
  makes_own_input_ = chosen.fusion == &fusion;
  if (makes_own_input_) fp8_.is_needed = false;
  if (makes_own_input_ && lora_ == nullptr) prologue_.is_needed = false;
  chosen.fusion = gemm_.problem.fusion;
  gemm_.problem = chosen;
  return {};
}

// The caller forces, and hears of, the GEMM's kernels only. One that is forced for the sake of an
// activation need not suit the GEMM after it.
Status Layer::plan(int device, const ng_call& call, ng_plan* report, Layer* next) {
  const ng_call free = unforced(call);
  Status status = plan_gemm(device, call, report, next);
  const bool is_tied = follows_gated_gemm_ || (follows_gemm_ && gemm_.problem.fusion != nullptr);
  if (!status.ok() && is_tied) status = plan_gemm(device, free, report, next);
  NG_TRY(std::move(status));

  Unheard unheard(report);
  const auto plan_step = [&](const char* operation, auto& step) -> Status {
    if (!step.is_needed) return {};
    Dispatch dispatch(operation, device, free, unheard.get());
    NG_TRY(dispatch.prepare());
    return dispatch.copy_plan(step.problem, step.plan);
  };
  NG_TRY(plan_step(prologue_.problem.operation(), prologue_));
  if (lora_ != nullptr) NG_TRY(lora_->plan(device, call, report));
  NG_TRY(plan_step(kQuantizeFp8, fp8_));
  return plan_step(kQuantizeNvfp4, nvfp4_);
}

size_t Layer::kernel_scratch_bytes() const {
  return std::max({prologue_.plan.config.scratch_bytes, fp8_.plan.config.scratch_bytes,
                   nvfp4_.plan.config.scratch_bytes, gemm_.plan.config.scratch_bytes});
}

Status Layer::launch(const Launch& launch) const {
  Launch earlier = gemm_.is_needed ? launch.before_another() : launch;
  earlier.target.options.constant_weights = false;  // Only the GEMM has that promise.
  if (prologue_.is_needed) NG_TRY(run_plan(prologue_.plan, prologue_.problem, earlier));
  if (fp8_.is_needed) NG_TRY(run_plan(fp8_.plan, fp8_.problem, earlier));
  if (nvfp4_.is_needed) NG_TRY(run_plan(nvfp4_.plan, nvfp4_.problem, earlier));
  if (lora_ == nullptr) return gemm_.is_needed ? launch_gemm(launch) : Status{};
  // The shrink comes first, so that the GEMM's weights are in flight while it runs.
  NG_TRY(lora_->launch_shrink(launch));
  NG_TRY(launch_gemm(launch.before_another()));
  return lora_->launch_expand(gemm_.problem.epilogue.out, launch);
}

Status Layer::launch_gemm(Launch launch) const {
  if (follows_own_kernel()) launch.target.options.constant_weights = true;  // As it was planned.
  launch.gemm_us = gemm_.plan.config.estimated_us;
  if (!makes_own_input_) return run_plan(gemm_.plan, gemm_.problem, launch);
  const Fusion fusion = fusion_with_input();
  GemmProblem gemm = gemm_.problem;
  gemm.fusion = &fusion;
  return run_plan(gemm_.plan, gemm, launch);
}

Status Layer::run(std::initializer_list<Layer*> list, int device, const ng_call& call,
                  ng_plan* report) {
  const std::span layers(list);
  const auto after = [&](size_t index) {
    return index + 1 < layers.size() ? layers[index + 1] : nullptr;
  };
  const auto place_all = [&](Arena& arena) {
    for (size_t index = 0; index < layers.size(); ++index) {
      layers[index]->place(arena);
      if (index > 0) layers[index - 1]->place_result(*layers[index], arena);
    }
  };
  Arena sizes(nullptr);
  place_all(sizes);
  const Arena unfused = sizes;

  Unheard unheard(report);
  size_t kernel_bytes = 0;  // Each kernel's own scratch is dead before the next starts.
  bool has_operands = false;
  for (size_t index = 0; index < layers.size(); ++index) {
    Layer* layer = layers[index];
    layer->follows_gemm_ = index > 0 && layers[index - 1]->gemm_.is_needed;
    NG_TRY(layer->plan(device, call, index == 0 ? report : unheard.get(), after(index)));
    if (layer->gemm_.plan.form) place_all(sizes = Arena(nullptr));
    kernel_bytes = std::max(kernel_bytes, layer->kernel_scratch_bytes());
    has_operands |= layer->precedes_gemm() || (layers.size() > 1 && !layer->is_idle());
  }
  // A query without addresses leaves open whether the sum is in place, and so which form will run.
  const Matrix& sum = layers[0]->prologue_.problem.norm.sum;
  if (report != nullptr && sum.present() && sum.data == nullptr) sizes = unfused;
  sizes.take(kernel_bytes);
  const size_t bytes = has_operands ? sizes.used() : kernel_bytes;

  Dispatch whole(layers[0]->operation_, device, call, report);
  if (report != nullptr) {
    whole.report(layers[0]->gemm_.plan, bytes);
    return {};
  }
  NG_TRY(whole.prepare());
  Launch launch;
  NG_TRY(whole.begin_launch(layers[0]->gemm_.plan, bytes, launch));
  if (has_operands) {
    Arena arena(launch.scratch);
    place_all(arena);
    launch.scratch = arena.take(kernel_bytes);
  }
  for (size_t index = 0; index < layers.size(); ++index) {
    const bool is_followed = after(index) != nullptr && !after(index)->is_idle();
    launch.upcoming = is_followed ? upcoming_of(after(index)->gemm_.problem) : Upcoming{};
    NG_TRY(layers[index]->launch(is_followed ? launch.before_another() : launch));
  }
  return {};
}

}  // namespace ng::ops
