// The linear layer: a quantiser, and then the GEMM.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/linear.h"

namespace ng::ops {

// Checks the arguments and runs, or only fills `report` if there is one.
Status linear(const ng_linear_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
