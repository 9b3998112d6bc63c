#include "cpu/expert_steps.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/epilogue.hpp"
#include "core/output_tile.hpp"
#include "cpu/parallel.hpp"

namespace ng::cpu {
namespace {

// Quantises `value(col)` into one row of a product's input.
template <class Value>
void quantize_row(const ExpertProduct& product, int64_t row, Value value) {
  std::array<float, kScaleBlock> values{};
  for (int start = 0; start < product.k; start += kScaleBlock) {
    const int count = piece_length(product.k, start, kScaleBlock);
    uint32_t amax = 0;
    for (int i = 0; i < count; ++i) {
      values[i] = value(start + i);
      amax = std::max(amax, magnitude_bits(values[i]));
    }
    const float scale = activation_scale(amax);
    *product.scales.at<float>(0, row, start / kScaleBlock) = scale;
    auto* codes = product.codes.at<uint8_t>(0, row, start);
    for (int i = 0; i < count; ++i) codes[i] = float_to_e4m3(values[i] / scale);
  }
}

void copy_row(const ExpertProduct& product, int64_t from, int64_t to) {
  std::copy_n(product.codes.at<uint8_t>(0, from, 0), product.k,
              product.codes.at<uint8_t>(0, to, 0));
  for (int block = 0; block < ceil_div(product.k, kScaleBlock); ++block) {
    *product.scales.at<float>(0, to, block) = *product.scales.at<float>(0, from, block);
  }
}

// A counting sort, whose cursors start where the experts do and finish as their ends.
void sort_slots(const ExpertsProblem& problem) {
  std::vector<int32_t> counts(problem.experts);
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const int expert = problem.expert_of(slot / problem.top_k, slot % problem.top_k);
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
        copy_row(problem.gate_up, first_row, row);
        continue;
      }
      first_row = row;
      quantize_row(problem.gate_up, row,
                   [&](int col) { return load_float(problem.x, 0, token, col); });
    }
  });
  return {};
}

Status activate(const ExpertsProblem& problem, const Launch& launch) {
  parallel_for(problem.ends[problem.experts - 1], launch.cpu_threads, [&](int64_t row) {
    const auto* gate = problem.gate_up.out.at<uint16_t>(0, row, 0);
    const uint16_t* up = gate + problem.intermediate();
    quantize_row(problem.down, row,
                 [&](int col) { return swiglu(bf16_to_float(gate[col]), bf16_to_float(up[col])); });
  });
  return {};
}

Status combine(const ExpertsProblem& problem, const Launch& launch) {
  parallel_for(problem.tokens, launch.cpu_threads, [&](int64_t token) {
    std::vector<float> sums(problem.hidden());
    for (int choice = 0; choice < problem.top_k; ++choice) {
      const int row = problem.rows[token * problem.top_k + choice];
      if (row == kNoRow) continue;
      const float weight = load_float(problem.weights, 0, token, choice);
      const auto* values = problem.down.out.at<uint16_t>(0, row, 0);
      for (int col = 0; col < problem.hidden(); ++col) {
        sums[col] += rounded_product(weight, bf16_to_float(values[col]));
      }
    }
    for (int col = 0; col < problem.hidden(); ++col) {
      store_float(problem.out, 0, token, col, sums[col]);
    }
  });
  return {};
}

}  // namespace

ExpertSteps expert_steps() { return {route, activate, combine}; }

}  // namespace ng::cpu
