// The grouped block-scaled FP8 GEMM.
#pragma once

#include "core/gemm_problem.hpp"
#include "core/status.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/experts.h"

namespace ng::ops {

inline constexpr Dtypes kIndices{NG_INT32, NG_INT64};

// Checks a stack of weights and their scales, and starts the problem of multiplying by them.
Status take_grouped_weights(Argument w, Argument w_scale, int32_t expected_rows,
                            GemmProblem& problem);

// Checks the arguments and runs, or only fills `report` if there is one.
Status fp8_grouped_gemm(const ng_fp8_grouped_gemm_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
