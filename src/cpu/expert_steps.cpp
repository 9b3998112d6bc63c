#include "cpu/expert_steps.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/activation.hpp"
#include "core/epilogue.hpp"
#include "core/expert_adapters.hpp"
#include "core/output_tile.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

// The columns that share a scale.
int span_of(const ExpertProduct& product) {
  return product.scaling == Scaling::kGroup ? 1 << product.group_shift : product.k;
}

// Converts `values` into one row of a GEMM's input, and spoils them.
void write_row(const ExpertProduct& product, int64_t row, int expert, std::vector<float>& values) {
  const int span = span_of(product);
  for (int64_t start = 0; product.scaling != Scaling::kNone && start < product.k; start += span) {
    const std::span part(values.data() + start, piece_length(product.k, start, span));
    uint32_t amax = 0;
    for (const float value : part) amax = std::max(amax, magnitude_bits(value));
    const float scale = product.scaling == Scaling::kGiven ? product.given_scale.or_one(expert)
                                                           : product.found_scale(amax);
    *product.scales.at<float>(0, row, start / span) = scale;
    for (float& value : part) value /= scale;
  }
  store_run(product.codes, {0, row, 0, product.k}, values.data());
}

void copy_row(const ExpertProduct& product, int64_t from, int64_t to) {
  const int64_t bytes = element_bytes(product.codes.dtype);
  const auto row = [&](int64_t index) {
    return static_cast<uint8_t*>(product.codes.data) + product.codes.offset(0, index, 0) * bytes;
  };
  std::copy_n(row(from), product.k * bytes, row(to));
  if (product.scaling == Scaling::kNone) return;
  for (int block = 0; block < ceil_div(int64_t{product.k}, span_of(product)); ++block) {
    *product.scales.at<float>(0, to, block) = *product.scales.at<float>(0, from, block);
  }
}

std::vector<float> read_row(const Matrix& matrix, int64_t row, int cols) {
  std::vector<float> values(cols);
  load_run(matrix, {0, row, 0, cols}, values.data());
  return values;
}

int expert_at(const ExpertsProblem& problem, int64_t token, int choice) {
  return problem.expert_of(load_index(problem.ids, token, choice));
}

// A counting sort, whose cursors start where the experts do and finish as their ends.
void assign_rows(const ExpertsProblem& problem) {
  std::vector<int32_t> counts(problem.experts);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int expert = expert_at(problem, slot / problem.top_k, slot % problem.top_k);
    problem.rows[slot] = expert;
    if (expert != kNoGroup) ++counts[expert];
  }
  std::exclusive_scan(counts.begin(), counts.end(), problem.ends, 0);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int expert = problem.rows[slot];
    problem.rows[slot] = expert == kNoGroup ? kNoRow : problem.ends[expert]++;
    if (expert != kNoGroup) problem.record_row(problem.rows[slot], slot / problem.top_k, expert);
  }
}

// What the expert of a token's `choice` is given.
std::vector<float> read_input(const ExpertsProblem& problem, int64_t token, int choice) {
  std::vector<float> values = read_row(problem.x, token, problem.hidden());
  if (problem.weighs_input) {
    const float weight = load_float(problem.weights, 0, token, choice);
    for (float& value : values) value *= weight;
    round_run(problem.x.dtype, values.data(), problem.hidden());
  }
  return values;
}

void scatter_token(const ExpertsProblem& problem, int64_t token) {
  int earlier_row = kNoRow;
  for (int choice = 0; choice < problem.top_k; ++choice) {
    const int row = problem.rows[token * problem.top_k + choice];
    if (row == kNoRow) continue;
    if (earlier_row != kNoRow && !problem.converts_each_slot()) {
      copy_row(problem.gate_up, earlier_row, row);
      continue;
    }
    earlier_row = row;
    std::vector<float> values = read_input(problem, token, choice);
    write_row(problem.gate_up, row, expert_at(problem, token, choice), values);
  }
}

Status sort(const ExpertsProblem& problem, const Launch& launch) {
  assign_rows(problem);
  if (!problem.gate_up.codes.present()) return {};
  parallel_for(problem.tokens, launch.cpu_threads, [&](int64_t token) {
    if (problem.sources == nullptr) return scatter_token(problem, token);
    std::vector<float> values = read_row(problem.x, token, problem.hidden());
    write_row(problem.gate_up, token, 0, values);
  });
  return {};
}

// A counting sort, in which each pair's counter becomes its next position.
void list_segments(const ExpertsProblem& problem, const ExpertAdapters& adapters) {
  std::vector<int32_t> counters(adapters.pairs);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    if (const int pair = adapters.pair_of(problem, slot); pair != kNoPair) ++counters[pair];
  }
  int segment = 0;
  int position = 0;
  for (int pair = 0; pair < adapters.pairs; ++pair) {
    adapters.fill_tables(problem, pair);
    if (counters[pair] != 0) adapters.set_segment(problem, segment++, position, pair);
    position += std::exchange(counters[pair], position);
  }
  while (segment <= adapters.segments) adapters.set_segment(problem, segment++, position, kNoPair);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int pair = adapters.pair_of(problem, slot);
    if (pair != kNoPair) adapters.permutation[counters[pair]++] = problem.rows[slot];
  }
}

Status pair_up(const ExpertsProblem& problem, const ExpertAdapters& adapters,
               const Launch& launch) {
  list_segments(problem, adapters);
  if (!adapters.inputs.codes.present()) return {};
  parallel_for(problem.slots(), launch.cpu_threads, [&](int64_t index) {
    const int slot = static_cast<int>(index);
    if (adapters.pair_of(problem, slot) == kNoPair) return;
    std::vector<float> values = read_input(problem, slot / problem.top_k, slot % problem.top_k);
    write_row(adapters.inputs, problem.rows[slot], 0, values);
  });
  return {};
}

Status activate_rows(const ExpertsProblem& problem, const Launch& launch) {
  const Activation& activation = problem.activation;
  const int cols = problem.intermediate();
  parallel_for(problem.ends[problem.experts - 1], launch.cpu_threads, [&](int64_t row) {
    const int expert = problem.row_experts == nullptr ? 0 : problem.row_experts[row];
    const float up_scale = problem.up_scale.or_one(expert);
    const auto from = read_row(problem.gate_up.out, row, (activation.has_gate() ? 2 : 1) * cols);
    std::vector<float> values(cols);
    with_function(activation.function, [&](auto function) {
      for (int col = 0, gate = 0; col < cols; ++col, gate += activation.step()) {
        const float up = from[gate + activation.up_offset(cols)] * up_scale;
        values[col] = activate<HostMath, function>(activation, from[gate], up);
      }
    });
    round_run(problem.inner_dtype, values.data(), cols);
    write_row(problem.down, row, expert, values);
  });
  return {};
}

Status combine(const ExpertsProblem& problem, const Launch& launch) {
  parallel_for(problem.tokens, launch.cpu_threads, [&](int64_t token) {
    const int cols = problem.hidden();
    std::vector<float> sums(cols);
    std::vector<float> values(cols);
    for (int choice = 0; choice < problem.top_k; ++choice) {
      const int row = problem.rows[token * problem.top_k + choice];
      if (row == kNoRow) continue;
      const float weight = problem.weighs_input ? 1 : load_float(problem.weights, 0, token, choice);
      load_run(problem.down.out, {0, row, 0, cols}, values.data());
      for (int col = 0; col < cols; ++col) sums[col] += rounded_product(weight, values[col]);
    }
    for (float& sum : sums) sum *= problem.scale;
    if (problem.addend.present()) {
      load_run(problem.addend, {0, token, 0, cols}, values.data());
      for (int col = 0; col < cols; ++col) sums[col] += values[col];
    }
    store_run(problem.out, {0, token, 0, cols}, sums.data());
  });
  return {};
}

}  // namespace

ExpertSteps expert_steps() { return {sort, activate_rows, combine, pair_up}; }

}  // namespace ng::cpu
