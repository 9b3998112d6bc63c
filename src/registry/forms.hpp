// A GEMM that some kernels can run together with the steps around it.
#pragma once

#include <span>
#include <string>

#include "core/gemm_key.hpp"
#include "registry/planner.hpp"

namespace ng::registry {

// It differs from the plain problem in its gating and its gather, and in how the operands and the
// output lie in the workspace, which must follow from those.
struct FusedForm {
  GemmProblem problem;
  int saved_launches = 0;
  double saved_bytes = 0;  // That the other kernels no longer move.
};

struct GemmForms {
  const GemmProblem& plain;
  std::span<const FusedForm> fused;
};

// Each kernel gets the first fused form that it can run, or else the plain problem. It is ranked,
// and reported, with the time of the steps that this form leaves to other kernels. `Plan::form`
// names the chosen one's.
Status make_plan(const GemmForms& forms, const Request& request, Plan& plan);

inline void add_to_key(PlanKey& key, const GemmForms& forms) {
  add_to_key(key, forms.plain);
  for (const FusedForm& form : forms.fused) {
    key.add(kind_of(form.problem.gating) | int64_t{form.problem.gather.count} << 32);
  }
}

inline std::string describe(const GemmForms& forms) { return describe(forms.plain); }

}  // namespace ng::registry
