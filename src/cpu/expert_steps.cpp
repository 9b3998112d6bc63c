#include "cpu/expert_steps.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/activation.hpp"
#include "core/epilogue.hpp"
#include "core/output_tile.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

// The columns that share a scale.
int span_of(const Format& input, const ExpertProduct& product) {
  return input.scales_spans() ? kScaleBlock : product.k;
}

// Converts `values` into one row of a GEMM's input, and spoils them.
void write_row(const Format& input, const ExpertProduct& product, int64_t row,
               std::vector<float>& values) {
  const int span = span_of(input, product);
  for (int64_t start = 0; product.scales.present() && start < product.k; start += span) {
    const std::span part(values.data() + start, piece_length(product.k, start, span));
    uint32_t amax = 0;
    for (const float value : part) amax = std::max(amax, magnitude_bits(value));
    const float scale = activation_scale(amax);
    *product.scales.at<float>(0, row, start / span) = scale;
    for (float& value : part) value /= scale;
  }
  store_run(product.codes, {0, row, 0, product.k}, values.data());
}

void copy_row(const Format& input, const ExpertProduct& product, int64_t from, int64_t to) {
  const int64_t bytes = element_bytes(product.codes.dtype);
  const auto row = [&](int64_t index) {
    return static_cast<uint8_t*>(product.codes.data) + product.codes.offset(0, index, 0) * bytes;
  };
  std::copy_n(row(from), product.k * bytes, row(to));
  if (!product.scales.present()) return;
  for (int block = 0; block < ceil_div(int64_t{product.k}, span_of(input, product)); ++block) {
    *product.scales.at<float>(0, to, block) = *product.scales.at<float>(0, from, block);
  }
}

std::vector<float> read_row(const Matrix& matrix, int64_t row, int cols) {
  std::vector<float> values(cols);
  load_run(matrix, {0, row, 0, cols}, values.data());
  return values;
}

// A counting sort, whose cursors start where the experts do and finish as their ends.
void sort_slots(const ExpertsProblem& problem) {
  std::vector<int32_t> counts(problem.experts);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int expert =
        problem.expert_of(load_index(problem.ids, slot / problem.top_k, slot % problem.top_k));
    problem.rows[slot] = expert;
    if (expert != kNoGroup) ++counts[expert];
  }
  std::exclusive_scan(counts.begin(), counts.end(), problem.ends, 0);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int expert = problem.rows[slot];
    problem.rows[slot] = expert == kNoGroup ? kNoRow : problem.ends[expert]++;
  }
}

Status route(const ExpertsProblem& problem, const Launch& launch) {
  sort_slots(problem);
  parallel_for(problem.tokens, launch.cpu_threads, [&](int64_t token) {
    int first_row = kNoRow;
    for (int choice = 0; choice < problem.top_k; ++choice) {
      const int row = problem.rows[token * problem.top_k + choice];
      if (row == kNoRow) continue;
      if (first_row != kNoRow) {
        copy_row(problem.input, problem.gate_up, first_row, row);
        continue;
      }
      first_row = row;
      std::vector<float> values = read_row(problem.x, token, problem.hidden());
      write_row(problem.input, problem.gate_up, row, values);
    }
  });
  return {};
}

Status activate(const ExpertsProblem& problem, const Launch& launch) {
  parallel_for(problem.ends[problem.experts - 1], launch.cpu_threads, [&](int64_t row) {
    const int cols = problem.intermediate();
    std::vector<float> values = read_row(problem.gate_up.out, row, 2 * cols);
    for (int col = 0; col < cols; ++col) {
      values[col] = swiglu<HostMath>(values[col], values[cols + col]);
    }
    write_row(problem.input, problem.down, row, values);
  });
  return {};
}

Status combine(const ExpertsProblem& problem, const Launch& launch) {
  parallel_for(problem.tokens, launch.cpu_threads, [&](int64_t token) {
    std::vector<float> sums(problem.hidden());
    std::vector<float> values(problem.hidden());
    for (int choice = 0; choice < problem.top_k; ++choice) {
      const int row = problem.rows[token * problem.top_k + choice];
      if (row == kNoRow) continue;
      const float weight = load_float(problem.weights, 0, token, choice);
      load_run(problem.down.out, {0, row, 0, problem.hidden()}, values.data());
      for (int col = 0; col < problem.hidden(); ++col) {
        sums[col] += rounded_product(weight, values[col]);
      }
    }
    for (float& sum : sums) sum *= problem.scale;
    store_run(problem.out, {0, token, 0, problem.hidden()}, sums.data());
  });
  return {};
}

}  // namespace

ExpertSteps expert_steps() { return {route, activate, combine}; }

}  // namespace ng::cpu
