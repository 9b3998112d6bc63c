// What adapters add to one GEMM of a layer: a shrink before it, and an expand after it.
#pragma once

#include "core/gemm_problem.hpp"
#include "ops/arena.hpp"
#include "ops/lora_arguments.hpp"
#include "registry/planner.hpp"

namespace ng::ops {

class LoraUpdate {
 public:
  // Takes the factors for a GEMM whose n and k are known. They have `ndim` dimensions, of which
  // the first is the slot. That leaves the batches, but for their sizes, and the expand's slices.
  Status read_factors(const ng_tensor& a, const ng_tensor& b, int ndim, const LoraNames& names,
                      int64_t rows, const GemmProblem& gemm);

  // The whole of a linear layer's pool.
  Status read(const ng_lora& given, const LoraNames& names, const GemmProblem& gemm);

  // Slices are runs of rows, so they cannot be a gate and an up projection that are interleaved.
  Status check_slices(const LoraNames& names, bool is_interleaved) const;

  bool has_work() const;

  // `x` is the GEMM's input in 16 bits. Without memory, that is as good for planning.
  void place(const Matrix& x, Arena& arena);
  // The caller neither forces these kernels nor hears of them. They need no scratch of their own.
  Status plan(int device, const ng_call& call, const ng_plan* report);

  Status launch_shrink(const Launch& launch) const;
  Status launch_expand(const Matrix& out, const Launch& launch) const;

  LoraProblem shrink;
  LoraProblem expand;

 private:
  registry::Plan shrink_plan_;
  registry::Plan expand_plan_;
};

// Checks a pool's tensors against what the call writes, and against the device of `first`.
Status check_lora_memory(const ng_lora& given, const LoraNames& names, Argument first,
                         std::initializer_list<Argument> outputs, bool planning);

}  // namespace ng::ops
