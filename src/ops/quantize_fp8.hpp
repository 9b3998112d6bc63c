// The FP8 quantiser and its inverse.
#pragma once

#include "core/quant_problem.hpp"
#include "core/status.hpp"
#include "narrowgemm/quantize.h"

namespace ng::ops {

// Each runs, or only fills `report` if there is one.
Status quantize_fp8(const ng_quantize_fp8_args& args, const ng_call& call, ng_plan* report);
Status dequantize_fp8(const ng_dequantize_fp8_args& args, const ng_call& call, ng_plan* report);

// Under one scale, dense tensors are a single row, so that short or odd rows cost nothing.
void join_dense_rows(QuantProblem& problem);

// Whether quantising needs no kernel.
bool writes_nothing(const QuantProblem& problem);

}  // namespace ng::ops
