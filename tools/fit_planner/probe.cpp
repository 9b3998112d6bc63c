// Hopper's planners behind a few C functions, for the fit. It is built with NG_FITTING, which
// exports their tables of costs.
#include <algorithm>
#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "core/gemm_support.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/dense/plan.hpp"
#include "cuda/sm90/layer/plan.hpp"
#include "cuda/sm90/ragged/plan.hpp"
#include "cuda/sm90/skinny/plan.hpp"
#include "cuda/sm90/w4_stream/plan.hpp"
#include "cuda/sm90/w4_tile/plan.hpp"
#include "registry/forms.hpp"
#include "registry/label.hpp"

namespace ng {
namespace {

// Those of `kVariants` come first.
const std::vector<Kernel<GemmProblem>> kKernels = [] {
  std::vector<Kernel<GemmProblem>> all;
  for (const auto& family :
       {sm90::gemm_kernels(), sm90::dense::gemm_kernels(), sm90::layer::gemm_kernels(),
        sm90::ragged::gemm_kernels(), sm90::w4::stream_kernels(), sm90::w4::tile_kernels(),
        sm90::skinny::gemm_kernels()}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}();

struct Candidate {
  size_t problem;
  size_t kernel;
  size_t config;
  sm90::Tuning tuning;  // For a kernel of `kVariants`.
  double step_us;       // Of a kernel before it.
};

DeviceInfo device;
const Target kTarget{&device, {}};
std::vector<GemmProblem> problems;
std::deque<Fusion> fusions;
std::vector<Candidate> candidates;

constexpr int64_t kScalePitch = 1 << 20;  // Tokens are adjacent, and there are fewer than this.

Operand operand_of(const Format& format, int64_t k, int64_t group_rows) {
  const int64_t cols = format.stored_cols(k);
  Operand operand{.codes = {nullptr, format.dtype(), group_rows * cols, cols, 1}, .format = format};
  if (format.scales_elements()) {
    operand.scales = {nullptr, NG_UINT8, 0, round_up(k / format.scale_cols, 4), 1};
    operand.scale_layout = ScaleLayout::k128x4;
  } else if (format.scale_type != ScaleType::kNone) {
    operand.scales = {nullptr, NG_FLOAT32, 0, 1, kScalePitch};
  }
  return operand;
}

Pairing pairing_for(std::string_view kind) {
  if (kind == "bf16") return pairing_of(formats::kBf16);
  if (kind == "nvfp4") return pairing_of(formats::kNvfp4);
  return pairing_of(kind.starts_with("channel") ? formats::kFp8Row : formats::kFp8Block);
}

std::vector<Config> configs_of(size_t problem, size_t kernel) {
  std::vector<Config> configs;
  if (refusal_of(kKernels[kernel].info.takes, problems[problem]) == nullptr) {
    kKernels[kernel].configure(problems[problem], kTarget, configs);
  }
  return configs;
}

// Adds a problem and its candidates, and returns their labels.
std::string add_candidates(const GemmProblem& problem, double step_us) {
  problems.push_back(problem);
  std::string labels;
  for (size_t kernel = 0; kernel < kKernels.size(); ++kernel) {
    const std::vector<Config> configs = configs_of(problems.size() - 1, kernel);
    std::vector<sm90::Tuning> tunings(configs.size());
    if (kernel < sm90::kVariants.size() && !configs.empty()) {
      tunings = sm90::tunings_for(problem, sm90::kVariants[kernel], kTarget);
    }
    for (size_t config = 0; config < configs.size(); ++config) {
      candidates.push_back({problems.size() - 1, kernel, config, tunings[config], step_us});
      labels += registry::label_of(kKernels[kernel].info, configs[config]) + ' ';
    }
  }
  return labels;
}

Fusion fusion_for(const GemmProblem& problem, bool has_norm) {
  Fusion fusion;
  PrologueProblem& input = fusion.input;
  input.rows = problem.m;
  input.cols = static_cast<int>(problem.k);
  input.x = {nullptr, NG_BFLOAT16, 0, problem.k, 1};
  input.scaling = Scaling::kGroup;
  alignas(16) static char sum;  // Its address only has to differ from the others.
  if (has_norm) input.norm = {input.x, input.x, {&sum, NG_BFLOAT16, 0, problem.k, 1}};
  return fusion;
}

}  // namespace

extern "C" {

void set_device(const DeviceInfo* info) { device = *info; }

// Adds a problem as `operands.py` calls it, and all of its candidates. Each of those has the next
// number. Returns their labels, with spaces between.
const char* add_problem(const char* kind, int m, int n, int k, int groups) {
  const Pairing pairing = pairing_for(kind);
  GemmProblem problem;
  problem.m = int64_t{m} * groups;
  problem.n = n;
  problem.k = k;
  problem.x = operand_of(pairing.x, k, 0);
  problem.w = operand_of(pairing.w, k, groups > 1 ? n : 0);
  problem.fast_accumulation = std::string_view(kind) == "channelfast";
  problem.epilogue.out = {nullptr, NG_BFLOAT16, 0, n, 1};
  if (groups > 1) {
    problem.grouping = {.layout = GroupLayout::kEnds,
                        .groups = groups,
                        .index = {nullptr, NG_INT32, 0, 0, 1},
                        .expected_rows = m};
  }

  const bool has_norm = std::string_view(kind) == "norm";
  const bool is_layer = has_norm || std::string_view(kind) == "linear";
  static std::string labels;
  labels = add_candidates(problem, is_layer ? registry::kLaunchUs : 0);
  if (is_layer) {
    problem.fusion = &fusions.emplace_back(fusion_for(problem, has_norm));
    labels += add_candidates(problem, 0);
  }
  return labels.c_str();
}

// The estimates of the numbered candidates, under the tables as they are now.
void estimate(const int64_t* numbers, size_t count, double* us) {
  std::vector<Config> configs;
  const Candidate* last = nullptr;
  for (size_t i = 0; i < count; ++i) {
    const Candidate& candidate = candidates[numbers[i]];
    // These have many tunings, so they are asked for just the one.
    if (candidate.kernel < sm90::kVariants.size()) {
      us[i] = sm90::estimate_us(problems[candidate.problem], sm90::kVariants[candidate.kernel],
                                candidate.tuning, kTarget) +
              candidate.step_us;
      continue;
    }
    if (last == nullptr || last->problem != candidate.problem || last->kernel != candidate.kernel) {
      configs = configs_of(candidate.problem, candidate.kernel);
      last = &candidate;
    }
    us[i] = configs[candidate.config].estimated_us + candidate.step_us;
  }
}

}  // extern "C"
}  // namespace ng
