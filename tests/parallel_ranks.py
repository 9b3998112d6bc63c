"""Under torchrun: a model that transformers' plans shard gives the logits of the whole one."""

import sys
import warnings
from pathlib import Path

import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import narrowgemm as ng
import tiny_models as tiny

EXPERTS = "model.layers.*.mlp.experts"
BY_WIDTH = {
    f"{EXPERTS}.gate_up_proj": "packed_colwise",
    f"{EXPERTS}.down_proj": "rowwise",
    EXPERTS: "moe_tp_experts",
}
BY_EXPERT = (
    {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
)
CASES = [
    # Shards of 192 cut a block of scales.
    ("llama", {"attention_bias": True, "mlp_bias": True}, "fp8-block", {}),
    ("qwen3", {}, "nvfp4", {}),
    ("phi3", {}, "fp8-channel", {}),
    ("moe", {}, "nvfp4", BY_EXPERT),
    ("gpt_oss", {}, "fp8-block", BY_EXPERT),
    ("moe", {"moe_intermediate_size": 384}, "fp8-block", {"tp_plan": BY_WIDTH}),
]


def held(model):
    return sum(x.nbytes for layer in tiny.narrow_layers(model).values() for x in layer.buffers())


warnings.simplefilter("ignore")
dist.init_process_group("gloo")
for index, (kind, changes, format, plan) in enumerate(CASES):
    folder = Path(sys.argv[1], f"{index} of {dist.get_rank()}")
    wide = tiny.build(kind, 1, **changes)
    whole = ng.quantize_(tiny.build(kind, 1, **changes), format, readers=["narrowgemm"])
    # Each rank writes its own copy.
    wide.should_save_on_this_rank = whole.should_save_on_this_rank = lambda _: True
    tiny.save(wide, folder / "wide")
    whole.save_pretrained(folder / "ours")

    def options(plan=plan):
        return (
            {"distributed_config": DistributedConfig(tp_size=2, **plan)}
            if plan
            else {"tp_plan": "auto"}
        )

    settings = ng.NarrowGemmConfig(format, readers=["narrowgemm"])
    auto = transformers.AutoModelForCausalLM
    for model in (
        ng.from_pretrained(folder / "ours", **options()),
        auto.from_pretrained(folder / "wide", quantization_config=settings, **options()),
    ):
        assert held(model) < 0.8 * held(whole), kind
        # The ranks' activations are quantised in other groups.
        bound = 0.02 if format == "nvfp4" else 0.05
        assert tiny.distance(tiny.logits(model), tiny.logits(whole)) < bound, kind
        tracked = model(tiny.TOKENS).logits.detach().float()
        assert tiny.distance(tracked, tiny.logits(model)) < 0.01, kind
        assert model.generate(tiny.TOKENS, max_new_tokens=2, do_sample=False).shape == (3, 11)
print("all agree")
dist.destroy_process_group()
