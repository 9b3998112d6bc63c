// What the plan cache and the log know of a GemmProblem.
#pragma once

#include <cinttypes>
#include <string>

#include "core/gemm_problem.hpp"
#include "core/plan_key.hpp"
#include "core/status.hpp"

namespace ng {

inline void add_to_key(PlanKey& key, const GemmProblem& problem) {
  // Naming every member makes a new one a compile error here, and not a stale plan.
  const auto& [m, n, k, x, w, scaling, x_scale, w_scale, w_scale_per_row, n_offset, k_offset,
               fast_accumulation, x_scale_layout, w_scale_layout, epilogue, grouping] = problem;
  const auto& [out, addend, bias, alpha, device_alpha] = epilogue;
  key.add(m, n, k, x, w, scaling, x_scale, w_scale, w_scale_per_row, n_offset, k_offset,
          fast_accumulation, x_scale_layout, w_scale_layout, out, addend, bias, alpha == 1,
          device_alpha, addend.data == out.data);
  if (!grouping.present()) return;
  const auto& [layout, groups, index, alignment, zero_gaps, expected_rows, list] = grouping;
  key.add(layout, groups, index, alignment, zero_gaps, expected_rows);  // A list follows the plan.
}

inline std::string describe(const GemmProblem& problem) {
  const Grouping& grouping = problem.grouping;
  return format("M = %" PRId64 ", N = %" PRId64 ", K = %" PRId64, problem.m, problem.n, problem.k) +
         (grouping.present() ? format(" in %" PRId64 " groups", grouping.groups) : "");
}

}  // namespace ng
