// Both kernels take a row at a time: the step into FP32 values, and those into the result. The
// reference goes element by element, and the threaded one in loops that the compiler vectorises.
#include "cpu/prologue_kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/quant_arithmetic.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

constexpr int kTaskElements = 1 << 14;  // Enough work to be worth waking a thread.

NG_INLINE float inverse_rms(const PrologueProblem& problem, double squares) {
  return 1 / std::sqrt(static_cast<float>(squares) / static_cast<float>(problem.cols) +
                       problem.norm.eps);
}

// Rounds a row's values to the dtype of x, and divides them by their scales, which it finds and
// writes unless they are given.
NG_INLINE void round_and_scale(const PrologueProblem& problem, int64_t row, float* values) {
  round_run(problem.x.dtype, values, problem.cols);
  if (problem.scaling == Scaling::kNone) return;
  const int span = problem.scaling == Scaling::kGroup ? 1 << problem.group_shift : problem.cols;
  int start = 0;
  do {
    const int end = start + std::min(span, problem.cols - start);
    if (problem.scaling != Scaling::kGiven) {
      uint32_t amax = 0;
      for (int col = start; col < end; ++col) amax = std::max(amax, magnitude_bits(values[col]));
      *problem.scale_of(row, start) = scale_from_amax(amax, NG_SCALE_AMAX, problem.pow2_scales);
    }
    const float scale = *problem.scale_of(row, start);
    for (int col = start; col < end; ++col) values[col] /= scale;
    start = end;
  } while (start < problem.cols);
}

void reference_norm(const PrologueProblem& problem, int64_t row, float* values) {
  const Norm& norm = problem.norm;
  double squares = 0;
  for (int col = 0; col < problem.cols; ++col) {
    values[col] = load_float(problem.x, 0, row, col);
    if (norm.residual.present()) {
      store_float(norm.sum, 0, row, col, values[col] + load_float(norm.residual, 0, row, col));
      values[col] = load_float(norm.sum, 0, row, col);
    }
    squares += double{values[col]} * values[col];
  }
  const float factor = inverse_rms(problem, squares);
  for (int col = 0; col < problem.cols; ++col) {
    const float weight = load_float(norm.weight, 0, 0, col);
    values[col] = normalized(values[col], factor, weight, norm.weight_offset);
  }
}

// `element(i)` is that of a row of x.
template <class Element>
NG_INLINE void activate_row(const PrologueProblem& problem, float* values, const Element& element) {
  const Activation& activation = problem.activation;
  const int step = activation.step();
  const int offset = activation.up_offset(problem.cols);
  with_function(activation.function, [&](auto function) {
    for (int col = 0; col < problem.cols; ++col) {
      values[col] = activate<HostMath, function>(activation, element(col * step),
                                                 element(col * step + offset));
    }
  });
}

Status run_reference(const PrologueProblem& problem, const Config& /*config*/,
                     const Launch& /*launch*/) {
  reference_prologue(problem);
  return {};
}

NG_INLINE double sum_of_squares(const float* values, int count) {
  constexpr int kLanes = 16;
  std::array<double, kLanes> sums{};
  int col = 0;
  for (; col + kLanes <= count; col += kLanes) {
    for (int i = 0; i < kLanes; ++i) sums[i] += double{values[col + i]} * values[col + i];
  }
  for (; col < count; ++col) sums[0] += double{values[col]} * values[col];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

NG_INLINE void threaded_norm(const PrologueProblem& problem, const Run& run, float* values,
                             float* spare) {
  const Norm norm = problem.norm;
  load_run(problem.x, run, values);
  if (norm.residual.present()) {
    load_run(norm.residual, run, spare);
    for (int col = 0; col < run.cols; ++col) values[col] += spare[col];
    store_run(norm.sum, run, values);
    load_run(norm.sum, run, values);
  }
  const float factor = inverse_rms(problem, sum_of_squares(values, run.cols));
  load_run(norm.weight, {.cols = run.cols}, spare);
  for (int col = 0; col < run.cols; ++col) {
    values[col] = normalized(values[col], factor, spare[col], norm.weight_offset);
  }
}

// `spare` has room for a row of x.
NG_INLINE void threaded_row(const PrologueProblem& problem, int64_t row, float* values,
                            float* spare) {
  const Run run{0, row, 0, problem.cols};
  if (problem.is_norm()) {
    threaded_norm(problem, run, values, spare);
  } else {
    load_run(problem.x, {0, row, 0, (problem.activation.has_gate() ? 2 : 1) * run.cols}, spare);
    activate_row(problem, values, [spare](int col) { return spare[col]; });
  }
  round_and_scale(problem, row, values);
  store_run(problem.out, run, values);
}

Status run_threaded(const PrologueProblem& problem, const Config& config, const Launch& launch) {
  const int rows_per_task = kTaskElements / std::clamp(problem.cols, 1, kTaskElements);
  parallel_for(ceil_div(problem.rows, rows_per_task), launch.cpu_threads, [&](int64_t task) {
    std::vector<float> buffer(size_t{3} * problem.cols);
    const int64_t end = std::min(problem.rows, (task + 1) * rows_per_task);
    with_level(level_of(config), [&](auto /*lanes*/) {
      const PrologueProblem local = problem;  // No store can change it, so loops vectorise.
      for (int64_t row = task * rows_per_task; row < end; ++row) {
        threaded_row(local, row, buffer.data(), buffer.data() + local.cols);
      }
    });
  });
  return {};
}

}  // namespace

void reference_prologue(const PrologueProblem& problem) {
  std::vector<float> values(problem.cols);
  for (int64_t row = 0; row < problem.rows; ++row) {
    if (problem.is_norm()) {
      reference_norm(problem, row, values.data());
    } else {
      activate_row(problem, values.data(),
                   [&](int col) { return load_float(problem.x, 0, row, col); });
    }
    round_and_scale(problem, row, values.data());
    for (int col = 0; col < problem.cols; ++col) store_float(problem.out, 0, row, col, values[col]);
  }
}

std::vector<Kernel<PrologueProblem>> prologue_kernels() {
  const KernelInfo reference{.name = "cpu_prologue_reference",
                             .operation = kPrologues,
                             .formats = "fp32, fp16 or bf16 values; those or e4m3 results",
                             .tags = "reference",
                             .priority = kReferencePriority};
  KernelInfo threaded = reference;
  threaded.name = "cpu_prologue_threaded";
  threaded.tags = "threaded";
  threaded.priority = kPortablePriority;
  threaded.parameters = {kLevelParameter};
  return {{reference, {}, run_reference},
          {threaded, configure_levels<PrologueProblem>, run_threaded}};
}

}  // namespace ng::cpu
