#include "cpu/route_kernels.hpp"

#include <algorithm>
#include <functional>
#include <span>

#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace ng::cpu {
namespace {

constexpr int kTaskTokens = 32;

std::vector<float> read_logits(const RouteProblem& problem, int token) {
  std::vector<float> logits(problem.experts);
  load_run(problem.logits, {0, token, 0, problem.experts}, logits.data());
  for (int col = 0; problem.bias.present() && col < problem.experts; ++col) {
    logits[col] += load_float(problem.bias, 0, 0, col);
  }
  return logits;
}

Softmax whole_softmax(std::span<const float> logits) {
  float shift = -INFINITY;
  for (const float logit : logits) shift = std::fmax(shift, logit);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - shift);
  return {shift, static_cast<float>(total)};
}

void put_best_first(std::span<RankKey> keys, int count) {
  std::ranges::partial_sort(keys, keys.begin() + count, std::greater{});
}

// It reorders the keys within each group.
void keep_best_groups(const RouteProblem& problem, std::span<RankKey> keys) {
  const size_t size = problem.experts / problem.groups;
  std::vector<RankKey> groups;
  for (int group = 0; group < problem.groups; ++group) {
    const auto members = keys.subspan(group * size, size);
    put_best_first(members, size > 1 ? 2 : 1);
    groups.push_back(
        problem.group_key(order_in(members[0]), size > 1 ? order_in(members[1]) : 0, group));
  }
  put_best_first(groups, problem.top_groups);
  for (const RankKey group : std::span(groups).subspan(problem.top_groups)) {
    std::ranges::fill(keys.subspan(index_of(group) * size, size), 0);
  }
}

std::vector<int> choose(const RouteProblem& problem, int token, std::span<const float> logits,
                        const Softmax& softmax) {
  std::vector<int> chosen(problem.top_k);
  if (problem.table.present()) {
    for (int i = 0; i < problem.top_k; ++i) chosen[i] = problem.listed_expert(token, i);
    return chosen;
  }
  std::vector<RankKey> keys(problem.experts);
  for (int expert = 0; expert < problem.experts; ++expert) {
    float value = logits[expert];
    if (problem.selection_bias.present()) {
      value = problem.score(value, softmax) + load_float(problem.selection_bias, 0, 0, expert);
    }
    keys[expert] = rank_key(order_of(value), expert);
  }
  if (problem.top_groups < problem.groups) keep_best_groups(problem, keys);
  put_best_first(keys, problem.top_k);
  for (int i = 0; i < problem.top_k; ++i) chosen[i] = index_of(keys[i]);
  return chosen;
}

void route_token(const RouteProblem& problem, int token) {
  if (problem.padding.present() && *problem.padding.at<uint8_t>(0, 0, token) != 0) {
    for (int i = 0; i < problem.top_k + problem.shared_experts; ++i)
      problem.write_padding(token, i);
    return;
  }
  const std::vector<float> logits = read_logits(problem, token);
  Softmax softmax;
  if (problem.needs_whole_softmax()) softmax = whole_softmax(logits);
  const std::vector<int> chosen = choose(problem, token, logits, softmax);
  if (!problem.needs_whole_softmax() && chosen[0] != kNoGroup) softmax.shift = logits[chosen[0]];

  const auto score_of = [&](int expert) {
    return expert == kNoGroup ? 0 : problem.score(logits[expert], softmax);
  };
  float sum = 0;
  for (const int expert : chosen) sum += score_of(expert);
  for (int i = 0; i < problem.top_k; ++i) {
    problem.write_choice(token, i, chosen[i], score_of(chosen[i]), sum);
  }
  for (int i = 0; i < problem.shared_experts; ++i) problem.write_shared(token, i);
}

Status run_reference(const RouteProblem& problem, const Config& /*config*/, const Launch& launch) {
  parallel_for(ceil_div(problem.tokens, kTaskTokens), launch.cpu_threads, [&](int64_t task) {
    const auto first = static_cast<int>(task * kTaskTokens);
    for (int token = first; token < std::min(first + kTaskTokens, problem.tokens); ++token) {
      route_token(problem, token);
    }
  });
  return {};
}

}  // namespace

std::vector<Kernel<RouteProblem>> route_kernels() {
  const KernelInfo info{.name = "cpu_route_reference",
                        .operation = kRoute,
                        .formats = "fp32, fp16 or bf16 logits",
                        .tags = "reference",
                        .priority = kReferencePriority};
  return {{info, {}, run_reference}};
}

}  // namespace ng::cpu
