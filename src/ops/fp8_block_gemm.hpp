// The block-scaled FP8 GEMM.
#pragma once

#include "core/status.hpp"
#include "core/tensor_checks.hpp"
#include "narrowgemm/gemm.h"

namespace ng::ops {

inline constexpr Dtypes kBlockCodes{NG_FLOAT8_E4M3};
inline constexpr Dtypes kBlockScales{NG_FLOAT32, NG_INT32};

// The columns that hold `blocks` scales, which are fewer if they are packed.
int64_t stored_cols(const ng_tensor& scales, int64_t blocks);

// Runs, or only fills `report` if there is one.
Status fp8_block_gemm(const ng_fp8_block_gemm_args& args, const ng_call& call, ng_plan* report);

}  // namespace ng::ops
