// The FP8 quantiser and its inverse.
#pragma once

#include "core/status.hpp"
#include "narrowgemm/quantize.h"

namespace ng::ops {

// Each runs, or only fills `report` if there is one.
Status quantize_fp8(const ng_quantize_fp8_args& args, const ng_call& call, ng_plan* report);
Status dequantize_fp8(const ng_dequantize_fp8_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
