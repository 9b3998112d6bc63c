// The choice of each token's experts, after the router's GEMM if there is one.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/route.h"

namespace ng::ops {

// Checks the arguments and runs, or only fills `report` if there is one.
Status route(const ng_route_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
