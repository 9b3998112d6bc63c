// The block-scaled FP8 GEMM.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/gemm.h"

namespace ng::ops {

// Runs, or only fills `report` if there is one.
Status fp8_block_gemm(const ng_fp8_block_gemm_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
