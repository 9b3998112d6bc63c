// The NVFP4 conversions. Each runs, or only fills `report` if there is one.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/nvfp4.h"

namespace ng::ops {

Status quantize_nvfp4(const ng_quantize_nvfp4_args& args, const ng_call& call, ng_plan* report);
Status dequantize_nvfp4(const ng_dequantize_nvfp4_args& args, const ng_call& call, ng_plan* report);
Status convert_nvfp4_scales(const ng_convert_nvfp4_scales_args& args, const ng_call& call,
                            ng_plan* report);

}  // namespace ng::ops
