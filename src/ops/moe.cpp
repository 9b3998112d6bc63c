#include "ops/moe.hpp"

#include "ops/dispatch.hpp"
#include "ops/moe_layer.hpp"

namespace ng::ops {

Status moe_as(const MoeForm& form, const ng_moe_args& args, const ng_call& call, ng_plan* report) {
  MoeLayer layer;
  NG_TRY(read_moe(form, args, report != nullptr, layer));
  if (layer.problem.tokens == 0 || layer.problem.hidden() == 0) {
    return dispatch_nothing(layer.gate_up_operation, layer.device, call, report);
  }
  bool taken = false;
  NG_TRY(run_unsorted_moe(layer, call, report, taken));
  return taken ? Status{} : run_sorted_moe(layer, call, report);
}

Status moe(const ng_moe_args& args, const ng_call& call, ng_plan* report) {
  static constexpr MoeForm kForm{NG_OPERAND_NAMES("w_gate_up"), NG_OPERAND_NAMES("w_down")};
  return moe_as(kForm, args, call, report);
}

}  // namespace ng::ops
