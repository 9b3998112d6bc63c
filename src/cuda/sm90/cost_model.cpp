#include "cuda/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/sm90/tunings.hpp"

namespace ng::sm90 {

double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const double items = tiling.items();
  const double size = tuning.cluster();
  const double clusters = std::min<double>(items, cluster_capacity(variant, tuning, target));
  const double sharing = std::ceil(clusters * size / target.sms());
  const double waves = std::ceil(items / clusters);
  const double blocks = ceil_div(tiling.k_blocks, tuning.split);
  const double tokens = std::min<double>(problem.m, variant.tokens);
  const double tensor = variant.streams() ? variant.consumers * std::max(2.0 * variant.tokens, 64.0 + variant.tokens)
      : std::ceil(tokens / 64) * std::max(2.0 * variant.rows, 64.0 + variant.rows);
  const double cycles = std::max({tensor * sharing * 1.15, 150.0, (tokens + tuning.rows) * 2.2 * sharing,
                                  1500.0 / tuning.stages + tensor / 2});
  const double compute = waves * (blocks * cycles + tokens * tuning.rows / 24) / 1700;
  const double l2 = items * size * blocks * 128 * (tokens / tuning.cluster_n + 1.0 * tuning.rows / tuning.cluster_m) / 7e6;
  const double memory = (1.0 * problem.n * problem.k + problem.m * (problem.k + 2.0 * problem.n)) / (target.device->memory_gb_per_s * 900.0);
  const double reduce = tuning.split > 1 ? 0.4 + tokens * tuning.rows / 8000 : 0;
  const double bound = std::pow(std::pow(compute, 4) + std::pow(l2, 4) + std::pow(memory, 4), 0.25);
  return 2 + bound + reduce + (blocks_per_sm(variant, tuning, *target.device) > sharing ? 0 : 0.6);
}

}  // namespace ng::sm90
