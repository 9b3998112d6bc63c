// A checked call of the expert layer, and the ways to run one.
#pragma once

#include <optional>

#include "core/experts_problem.hpp"
#include "ops/moe.hpp"
#include "ops/moe_adapters.hpp"

namespace ng::ops {

// Nothing is placed in the scratch yet. So each GEMM has its weights, n, k, the format of x, a
// bias, global scales and the groups' count and hint, and lacks m, the rest of x, its output and an
// index.
struct MoeLayer {
  ExpertsProblem problem;
  GemmProblem gate_up;
  GemmProblem down;
  const char* gate_up_operation = "";
  const char* down_operation = "";
  int device = NG_CPU;
  std::optional<MoeAdapters> adapters;  // Only if they have work.
};

// Makes all checks. Only the tokens and H may then be 0.
Status read_moe(const MoeForm& form, const ng_moe_args& args, bool planning, MoeLayer& layer);

// Sorts the slots by expert, for two grouped GEMMs. It takes any layer that is not empty, and runs
// it, or only fills `report` if there is one.
Status run_sorted_moe(MoeLayer& layer, const ng_call& call, ng_plan* report);

// The same in two GEMMs that do all of the other steps, except where a quantiser is faster apart.
// It does nothing, and clears `taken`, if no kernels of the device can.
Status run_unsorted_moe(const MoeLayer& layer, const ng_call& call, ng_plan* report, bool& taken);

}  // namespace ng::ops
