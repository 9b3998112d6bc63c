// A GEMM that some kernels can run together with the steps around it.
#pragma once

#include <span>
#include <string>

#include "core/gemm_key.hpp"
#include "registry/planner.hpp"

namespace ng::registry {

// A short kernel between two others, under PDL on an H200.
inline constexpr double kLaunchUs = 1.5;

// It differs from the plain problem in its gating, its gather and its fusion, and in how the
// operands and the output lie in the workspace, which must follow from those. The forms of one
// problem have at most one other fusion between them.
struct FusedForm {
  GemmProblem problem;
  int saved_launches = 0;
  double saved_bytes = 0;  // That the other kernels no longer move.
};

struct GemmForms {
  const GemmProblem& plain;
  std::span<const FusedForm> fused;
};

// A configuration is ranked, and reported, with the time of the steps that it leaves to other
// kernels, in the form that makes this least. `Plan::form` names the chosen one's. All forms split
// K as the plain problem's own plan does, so the bits do not depend on the choice.
Status make_plan(const GemmForms& forms, const Request& request, Plan& plan);

inline void add_to_key(PlanKey& key, const GemmForms& forms) {
  add_to_key(key, forms.plain);
  const Fusion* fusion = forms.plain.fusion;
  for (const FusedForm& form : forms.fused) {
    const GemmProblem& problem = form.problem;
    key.add(kind_of(problem.gating) | int64_t{problem.gather.count} << 32,
            static_cast<int64_t>(form.saved_bytes) * 4 + form.saved_launches);
    if (problem.fusion != forms.plain.fusion) fusion = problem.fusion;
  }
  if (fusion != forms.plain.fusion) add_to_key(key, *fusion);
}

inline std::string describe(const GemmForms& forms) { return describe(forms.plain); }

// Whether any kernel can run a problem, whatever parameters are forced, as a plan that has a `form`
// if so. A failure to plan would not be cached.
struct Attempt {
  const GemmProblem& problem;
};

Status make_plan(const Attempt& attempt, const Request& request, Plan& plan);
inline void add_to_key(PlanKey& key, const Attempt& attempt) { add_to_key(key, attempt.problem); }
inline std::string describe(const Attempt& attempt) { return describe(attempt.problem); }

}  // namespace ng::registry
