// The LoRA operators of torch.ops.narrowgemm.
#include "narrowgemm/lora.h"

#include "torch/operation.hpp"

namespace ng::binding {
namespace {

using Shrink = ng_lora_shrink_args;
using Expand = ng_lora_expand_args;
using Lookup = ng_lora_lookup_args;

// The operator takes its `own` parameters and then the members of its batch.
template <class Args, auto kRun, auto kPlan, class... Own>
Binding<Args, kRun, kPlan> with_batch(const char* name, const Own&... own) {
  const auto nested = [](Parameter member) {
    member.offset += offsetof(Args, batch);
    return member;
  };
  return {
      name,
      {own..., nested(input("starts", &ng_lora_batch::starts)),
       nested(optional_input("lengths", &ng_lora_batch::lengths)),
       nested(input("slots", &ng_lora_batch::slots)), nested(input("ranks", &ng_lora_batch::ranks)),
       nested(optional_input("permutation", &ng_lora_batch::permutation)),
       nested(integer("segments", &ng_lora_batch::segments))}};
}

const auto kShrink = with_batch<Shrink, ng_lora_shrink, ng_lora_shrink_plan>(
    "lora_shrink", input("x", &Shrink::x), input("weights", &Shrink::weights),
    output("out", &Shrink::out), integer("slices", &Shrink::slices));

const auto kExpand = with_batch<Expand, ng_lora_expand, ng_lora_expand_plan>(
    "lora_expand", input("x", &Expand::x), input("weights", &Expand::weights),
    output("out", &Expand::out), input("scalings", &Expand::scalings),
    optional_input("offsets", &Expand::offsets), integer("slices", &Expand::slices));

const auto kLookup = with_batch<Lookup, ng_lora_lookup, ng_lora_lookup_plan>(
    "lora_lookup", input("ids", &Lookup::ids), input("weights", &Lookup::weights),
    optional_input("extra", &Lookup::extra), output("out", &Lookup::out),
    integer("vocabulary", &Lookup::vocabulary), flag("clamp_ids", &Lookup::clamp_ids));

}  // namespace
}  // namespace ng::binding
