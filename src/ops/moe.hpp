// The expert layer, for weights of any format.
#pragma once

#include "narrowgemm/moe.h"
#include "ops/operands.hpp"

namespace ng::ops {

// How one entry point presents the layer.
struct MoeForm {
  OperandNames gate_up;
  OperandNames down;
};

// These check the arguments and run, or only fill `report` if there is one.
Status moe(const ng_moe_args& args, const ng_call& call, ng_plan* report);
Status moe_as(const MoeForm& form, const ng_moe_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
