// The mixture-of-experts layer.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/experts.h"

namespace ng::ops {

// Checks the arguments and runs, or only fills `report` if there is one.
Status fp8_experts(const ng_fp8_experts_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
