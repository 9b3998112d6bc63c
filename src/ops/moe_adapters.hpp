// The adapters of an expert layer, as steps between those of its sorted form.
#pragma once

#include <optional>

#include "core/expert_adapters.hpp"
#include "narrowgemm/moe.h"
#include "ops/lora_update.hpp"

namespace ng::ops {

class MoeAdapters {
 public:
  // Makes all checks of the pools and of `adapters`, for a call that has one of the three.
  Status read(const ng_moe_args& args, const ExpertsProblem& layer, const GemmProblem& gate_up,
              const GemmProblem& down, bool planning);

  ng_dtype dtype() const { return dtype_; }
  bool has_work() const { return gate_up_ || down_; }

  // The layer's products have their places. Without memory, that is as good for planning.
  void place(const ExpertsProblem& layer, Arena& arena);
  Status plan(int device, const ng_call& call, const ng_plan* report);

  // What comes before each GEMM, and after it. `before_down` follows the activation.
  Status before_gate_up(const ExpertsProblem& layer, const ExpertSteps& steps,
                        const Launch& launch) const;
  Status after_gate_up(const ExpertsProblem& layer, const Launch& launch) const;
  Status before_down(const ExpertsProblem& layer, const ExpertSteps& steps,
                     const Launch& launch) const;
  Status after_down(const ExpertsProblem& layer, const Launch& launch) const;

 private:
  struct Pool {
    LoraUpdate update;
    bool shares_a = false;
    bool shares_b = false;
  };

  Status read_pool(const ng_expert_lora& given, const LoraNames& names, const ExpertsProblem& layer,
                   const GemmProblem& gemm, Pool& pool, PairTables& tables);
  void place_pool(Pool& pool, const Matrix& x, PairTables& tables, Arena& arena) const;

  ng_dtype dtype_ = NG_ABSENT;
  ExpertAdapters step_;
  std::optional<Pool> gate_up_;
  std::optional<Pool> down_;
  ExpertProduct activated_;  // The second GEMM's input in 16 bits, where its own is FP8.
};

}  // namespace ng::ops
