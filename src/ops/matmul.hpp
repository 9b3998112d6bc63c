// The GEMM, for any formats and grouping.
#pragma once

#include "ops/operands.hpp"

namespace ng::ops {

// How one entry point presents the GEMM.
struct MatmulForm {
  OperandNames x;
  OperandNames w;
  bool batched = false;  // Whether x may be a stack without `counts`.
  bool grouped = false;  // Whether an index is required.
  const char* device_alpha = "device_alpha";
};

// These check the arguments and run, or only fill `report` if there is one.
Status matmul(const ng_matmul_args& args, const ng_call& call, ng_plan* report);
Status matmul_as(const MatmulForm& form, const ng_matmul_args& args, const ng_call& call,
                 ng_plan* report);

// Checks the bias, the addend and the output against the operands' extents, and takes them.
Status read_outputs(const ng_tensor& bias, const ng_tensor& addend, const ng_tensor& out,
                    const Extents& x, const Extents& w, Epilogue& epilogue);

// For `check_memory`: an input that is allowed to be `out` itself, and then counts as absent.
Argument unless_in_place(Argument input, const ng_tensor& out);

// Starts the grouping of a stack of weights.
Status take_groups(const OperandReader& w, int32_t expected_rows, Grouping& grouping);

}  // namespace ng::ops
