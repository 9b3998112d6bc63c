// The LoRA shrink, expand and look-up.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/lora.h"

namespace ng::ops {

// Each runs, or only fills `report` if there is one.
Status lora_shrink(const ng_lora_shrink_args& args, const ng_call& call, ng_plan* report);
Status lora_expand(const ng_lora_expand_args& args, const ng_call& call, ng_plan* report);
Status lora_lookup(const ng_lora_lookup_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
