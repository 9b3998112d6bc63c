#include "cuda/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "core/grouping.hpp"
#include "cuda/sm90/tunings.hpp"

namespace ng::sm90 {

double estimate_us(const GemmProblem& problem, const Variant& variant, const Tuning& tuning,
                   const Target& target) {
  const Tiling tiling = tiling_of(problem, variant, tuning);
  const bool grouped = problem.grouping.index.present();
  const double groups = expected_groups(problem);
  const double rows = expected_rows(problem);
  const double per_group = std::ceil(rows * (grouped ? 1.2 : 1) / variant.tokens);
  const double items = std::ceil(groups * per_group / tuning.cluster_m) * tiling.item_cols;
  const double size = tuning.cluster();
  const double clusters = std::min<double>(items, cluster_capacity(variant, tuning, target));
  const double sharing = std::ceil(clusters * size / target.sms());
  const double waves = grouped ? items / clusters + 0.4 : std::ceil(items / clusters);
  const double blocks = ceil_div(tiling.k_blocks, tuning.split);
  const double tokens = grouped ? std::min<double>(variant.tokens, rows / per_group + 24) : std::min<double>(rows, variant.tokens);
  const double tensor = variant.streams() ? variant.consumers * std::max(3.5 * variant.tokens, 64.0 + variant.tokens)
      : std::ceil(tokens / 64) * std::max(2.0 * variant.rows, 64.0 + variant.rows) + (variant.recipe().fast_accumulation ? 0 : 60);
  const double cycles = std::max({tensor * sharing, 170.0, (tokens + tuning.rows) * 2.2 * sharing,
                                  1500.0 / tuning.stages + tensor / 2});
  const double compute = waves * (blocks * cycles + tokens * tuning.rows / 32 + 200) / 1700;
  const double l2 = items * size * blocks * 128 * (tokens / tuning.cluster_n + 1.0 * tuning.rows / tuning.cluster_m) / 10e6;
  const double memory = groups * (128.0 * problem.n * tiling.k_blocks + rows * (128.0 * tiling.k_blocks + 2.0 * problem.n)) / (target.device->memory_gb_per_s * 900.0);
  const double reduce = tuning.split > 1 ? 0.4 + tokens * tuning.rows / 10000 : 0;
  const double bound = std::pow(std::pow(compute, 4) + std::pow(l2, 4) + std::pow(memory, 4), 0.25);
  return 2 + bound + reduce + (sharing > 1 ? 0.6 : 0);
}

}  // namespace ng::sm90
