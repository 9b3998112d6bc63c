// The norm and the activations, as calls of their own and as a layer's first step.
#pragma once

#include "core/prologue_problem.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/prologue.h"

namespace ng::ops {

// Each runs, or only fills `report` if there is one.
Status rms_norm(const ng_rms_norm_args& args, const ng_call& call, ng_plan* report);
Status activate(const ng_activate_args& args, const ng_call& call, ng_plan* report);

// Leaves `activation` as it is for NG_FUNCTION_NONE.
Status read_activation(const ng_activation& given, Activation& activation);

// Takes x and at most one step: all of the problem but its output.
Status read_prologue(Argument x, const ng_norm& norm, const ng_activation& activation,
                     PrologueProblem& problem);

// The arguments of `check_memory` for a norm, which may write its sum over x or the residual.
struct NormMemory {
  NormMemory(const ng_tensor& given_x, const ng_norm& norm);

  Argument x;
  Argument weight;
  Argument residual;
  Argument sum;

  // An input that is present.
  Argument first() const { return x.present() ? x : weight; }
};

}  // namespace ng::ops
