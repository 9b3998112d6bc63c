// What the plan cache and the log know of a GemmProblem.
#pragma once

#include <cinttypes>
#include <string>

#include "core/fusion.hpp"
#include "core/gemm_problem.hpp"
#include "core/plan_key.hpp"
#include "core/status.hpp"

namespace ng {

// Naming every member makes a new one a compile error here, and not a stale plan.
inline void add_to_key(PlanKey& key, const Operand& operand) {
  const auto& [codes, scales, format, scale_layout, row_offset, k_offset, group_size, zero_points] =
      operand;
  key.add(codes, scales, format.id | row_offset << 8 | k_offset << 16, scale_layout);
  if (group_size != 0) key.add(group_size, zero_points);
}

// All that plans depend on, but for the layout of the scales.
inline int32_t kind_of(const Gating& gating) {
  const auto& [activation, dtype, scaling, pow2_scales, scale] = gating;
  return activation.function | dtype << 8 | static_cast<int>(scaling) << 16 |
         (activation.interleaved ? 1 << 24 : 0) | (activation.limit == INFINITY ? 0 : 1 << 25);
}

inline void add_to_key(PlanKey& key, const GemmProblem& problem) {
  const auto& [m, n, k, x, w, fast_accumulation, epilogue, grouping, gating, gather, fusion] =
      problem;
  const auto& [out, addend, bias, alpha, device_alpha, x_global, w_global] = epilogue;
  add_to_key(key, x);
  add_to_key(key, w);
  key.add(m, n, k, fast_accumulation, out, addend, bias, alpha == 1, addend.data == out.data,
          device_alpha.present() || epilogue.divides(),
          kind_of(gating) | int64_t{gather.count} << 32);
  if (gating.scaling == Scaling::kGroup) key.add(gating.scale);
  key.add(fusion != nullptr);
  if (fusion != nullptr) add_to_key(key, *fusion);
  if (!grouping.present()) return;
  const auto& [layout, groups, index, alignment, zero_gaps, expected_rows, list] = grouping;
  key.add(layout, groups, index, alignment, zero_gaps, expected_rows);  // A list follows the plan.
}

inline std::string describe(const GemmProblem& problem) {
  const Grouping& grouping = problem.grouping;
  return format("M = %" PRId64 ", N = %" PRId64 ", K = %" PRId64, problem.m, problem.n, problem.k) +
         (grouping.present() ? format(" in %" PRId64 " groups", grouping.groups) : "") +
         (problem.gating.present() ? ", with an activation" : "");
}

}  // namespace ng
