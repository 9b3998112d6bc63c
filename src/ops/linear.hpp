// The linear layer, and the MLP block of two such layers.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/linear.h"

namespace ng::ops {

// Checks the arguments and runs, or only fills `report` if there is one.
Status linear(const ng_linear_args& args, const ng_call& call, ng_plan* report);
Status mlp(const ng_mlp_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
