// The calls for one format each. They fill the arguments of `matmul` or `moe`, and keep their own
// names for them. Each runs, or only fills `report` if there is one.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/experts.h"
#include "narrowgemm/gemm.h"
#include "narrowgemm/nvfp4.h"

namespace ng::ops {

Status gemm(const ng_gemm_args& args, const ng_call& call, ng_plan* report);
Status fp8_scaled_gemm(const ng_fp8_scaled_gemm_args& args, const ng_call& call, ng_plan* report);
Status fp8_block_gemm(const ng_fp8_block_gemm_args& args, const ng_call& call, ng_plan* report);
Status fp8_grouped_gemm(const ng_fp8_grouped_gemm_args& args, const ng_call& call, ng_plan* report);
Status nvfp4_gemm(const ng_nvfp4_gemm_args& args, const ng_call& call, ng_plan* report);
Status fp8_experts(const ng_fp8_experts_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
