// The GEMMs whose sums need no scale until they are finished.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/gemm.h"

namespace ng::ops {

// Each runs, or only fills `report` if there is one.
Status fp8_scaled_gemm(const ng_fp8_scaled_gemm_args& args, const ng_call& call, ng_plan* report);
Status gemm(const ng_gemm_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
