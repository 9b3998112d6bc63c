"""Tests of vLLM's real LoRA layers on our back end."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm_checks
import vllm_ranks as ranks
from driving import DEVICE
from stored_layers import tokens
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.utils import from_layer
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm_checks import routed
from vllm_ranks import EXPERTS, HIDDEN, INTERMEDIATE, build, finish_loading, forward, on_rank

import narrowgemm as ng
from engine_adapters import assert_adapted, expert_fault, factors, product
from graphs import capture
from narrowgemm.integrations import _environment
from narrowgemm.integrations.vllm import _lora
from narrowgemm.integrations.vllm._lora import _linear

said = vllm_checks.said
SLOTS = 3
CHOSEN = [2, -1, 0, 0, 2, 1, -1, 2, 0]  # Slot 1 is empty.


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setattr(_environment, "is_forced", lambda: True)
    if DEVICE == "cpu":  # Release 0.26 would pin memory, which needs a driver.
        monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)


def with_lora(config, **settings):
    settings = {"max_loras": SLOTS, "max_lora_rank": 32, "lora_dtype": torch.bfloat16} | settings
    return mock.patch.object(config, "lora_config", LoRAConfig(**settings))


def wrap(config, layer, parts, architecture="Qwen3MoeForCausalLM"):
    """As vLLM's manager does. Returns the wrapper, and a function to choose each token's slot."""
    lora = config.lora_config
    wrapper = from_layer(layer, SLOTS, lora, parts, SimpleNamespace(architectures=[architecture]))
    punica = get_punica_wrapper(16, max_batches=16, device=DEVICE, lora_config=lora)
    wrapper.set_mapping(punica)
    _linear.take(wrapper)
    assert type(wrapper).__module__.startswith("narrowgemm")

    def choose(slots):
        names = [slot + 1 for slot in slots]
        punica.update_metadata(LoRAMapping(names, names), [1, 2, 3], SLOTS + 1, 100)

    return wrapper, choose


def test_the_manager_is_hooked_once_lora_is_on(said):
    with on_rank("fp8-block") as config, with_lora(config):
        assert _lora.refusal(config) is None
        finish_loading(config, build(config, ranks.row))
    assert said == ["took 1 fp8-block linear layer"]
    assert hasattr(LoRAModelManager._create_lora_modules, "__wrapped__")


@pytest.mark.parametrize("checkpoint", ["fp8-block", "fp8-static", "compressed-nvfp4", "gptq"])
@pytest.mark.parametrize("compiled", [False, True])
def test_fused_columns_follow_swapped_adapters(checkpoint, compiled):
    with on_rank(checkpoint, 1, 2) as config, with_lora(config):
        model, sizes = build(config, ranks.qkv), {"q": 512, "k": 256, "v": 256}
        parts = [ranks.load_linear(model.layer, checkpoint, n, HIDDEN, p) for p, n in sizes.items()]
        bias = model.layer.bias.data.normal_()
        finish_loading(config, model)
        (layer, choose), updates = wrap(config, model.layer, list(sizes)), {}
        assert layer._width == 512

        def load(slot, *ranks_of_parts):
            pairs = [factors(w, r or 1) for w, r in zip(parts, ranks_of_parts, strict=True)]
            given = [p if r else (None, None) for p, r in zip(pairs, ranks_of_parts, strict=True)]
            layer.set_lora(slot, *map(list, zip(*given, strict=True)))
            updates[slot] = [
                (a, b.chunk(2)[1] * bool(r))
                for (a, b), r in zip(pairs, ranks_of_parts, strict=True)
            ]

        x, values = tokens(9, HIDDEN).to(DEVICE), torch.cat([w.chunk(2)[1] for w in parts])
        run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
        load(0, 32, 32, 32), load(2, 4, 0, 11), choose(CHOSEN)
        assert_adapted(out := forward(config, run, x).clone(), x, values, updates, CHOSEN, bias)
        replay = capture(lambda: out.copy_(forward(config, run, x)), DEVICE)
        load(0, 0, 3, 3), load(1, 20, 32, 1), layer.reset_lora(2), updates.pop(2)
        choose(CHOSEN[::-1])
        replay()
        assert_adapted(out, x, values, updates, CHOSEN[::-1], bias)
        choose([-1] * 9)
        assert_adapted(forward(config, run, x), x, values, {}, [], bias)
        torch.compiler.reset()


@pytest.mark.parametrize("kind", ["ours", "wide", "replicated"])
def test_a_layer_of_one_part(kind):
    def make(quant_config):
        if kind == "replicated":
            return ReplicatedLinear(HIDDEN, HIDDEN, False, quant_config=None, return_bias=False)
        return ranks.row(quant_config if kind == "ours" else None)

    with on_rank("fp8-block") as config, with_lora(config):
        model = build(config, make)
        if kind == "ours":
            values = ranks.load_linear(model.layer, "fp8-block", HIDDEN, HIDDEN)
        else:
            values = model.layer.weight.data.normal_(std=0.1).clone()
        finish_loading(config, model)
        layer, choose = wrap(config, model.layer, [])
        updates = {0: [factors(values, 5)], 2: [factors(values, 32)]}
        for slot, (pair,) in updates.items():
            layer.set_lora(slot, *pair)
        choose(CHOSEN)
        x = tokens(9, HIDDEN).to(DEVICE)
        assert_adapted(forward(config, layer, x[None])[0], x, values, updates, CHOSEN)


@pytest.mark.parametrize(
    ("checkpoint", "form", "placement"),
    [
        ("fp8-block", "each", "whole"),
        ("fp8-block", "each", "tensor"),
        ("compressed-channel", "each", "experts"),
        ("compressed-mxfp4", "shared", "tensor"),
        ("fp8-block", "stacked", "tensor"),
        ("compressed-nvfp4", "stacked", "whole"),
        ("modelopt-nvfp4", "each", "whole"),
        ("fp8-block", "interleaved", "whole"),
    ],
)
def test_experts(checkpoint, form, placement):
    rank, count = (0, 1) if placement == "whole" else (1, 2)
    parallel = {"enable_expert_parallel": True} if placement == "experts" else {}
    activation = ng.Activation(
        "gpt-oss" if form == "interleaved" else "swiglu", interleaved=form == "interleaved"
    )
    arguments = {"activation": "swigluoai"} if form == "interleaved" else {}
    with (
        on_rank(checkpoint, rank, count, **parallel) as config,
        with_lora(config, enable_moe_shared_loras=form == "shared"),
    ):
        model = build(config, lambda quant_config: ranks.experts(quant_config, **arguments))
        values = ranks.load_experts(model.layer, checkpoint, up_divisor=4)
        finish_loading(config, model)
        layer, choose = wrap(config, model.layer, ["w13"] if form == "stacked" else ["w1", "w3"])
        updates, local = {}, slice(3, 6) if parallel else slice(None)
        for slot, r in ((0, 32), (1, 8), (2, 5)):
            one, every = (1 if form == "shared" else EXPERTS,), (EXPERTS,)
            gate, up = (factors(w, r, (one, every)) for w in values[0][:2])
            down = factors(values[0][2], r, (every, one))
            given = [gate, down, up]
            if form == "stacked":
                up = gate[0], up[1]
                given = [(gate[0], torch.cat([gate[1], up[1]], dim=1)), down]
            layer.set_lora(slot, *([x[local] for x in each] for each in zip(*given, strict=True)))
            updates[slot] = [product(*pair) for pair in (gate, up, down)]
        layer.reset_lora(1), updates.pop(1)

        def weights_of(slot, expert):
            gate, up, down = (w.cpu() for w in values[expert])
            added = [each[expert] for each in updates.get(slot, [torch.zeros(EXPERTS, 1, 1)] * 3)]
            if form == "interleaved":
                rows = torch.stack([each.expand(INTERMEDIATE, HIDDEN) for each in added[:2]], dim=1)
                return torch.cat([gate, up]) + rows.flatten(0, 1), down + added[2]
            *first, last = (w + more for w, more in zip((gate, up, down), added, strict=True))
            own, shards = (0, 1) if parallel else (rank, count)
            return torch.cat([w.chunk(shards)[own] for w in first]), last.chunk(shards, 1)[own]

        x, logits, weights, ids = routed(9)
        given = x, ids.where(ids >= 3, -1) if parallel else ids, weights

        def fault(out, slots):
            return expert_fault(out, *given, slots, EXPERTS, weights_of, activation=activation)

        choose(CHOSEN)
        out = forward(config, layer, x, logits).clone()
        assert fault(out, CHOSEN) is None and fault(out, [-1] * 9)
        replay = capture(lambda: out.copy_(forward(config, layer, x, logits)), DEVICE)
        choose(CHOSEN[::-1])
        replay()
        assert fault(out, CHOSEN[::-1]) is None
        choose([-1] * 9)
        assert fault(forward(config, layer, x, logits), [-1] * 9) is None


@pytest.mark.parametrize(
    ("settings", "is_forced", "reason"),
    [
        ({}, False, "our LoRA layers are not tuned, and --force is not given"),
        ({"fully_sharded_loras": True}, True, "--fully-sharded-loras is set"),
        ({"lora_dtype": torch.float16}, True, "--lora-dtype is not the model's"),
        ({"max_loras": 3000}, True, "LoRA has 3000 slots for 6 experts"),
    ],
)
def test_what_stays_with_vllm(monkeypatch, settings, is_forced, reason):
    from narrowgemm.integrations.vllm import _describe, _reasons

    monkeypatch.setattr(_environment, "is_forced", lambda: is_forced)
    with on_rank("fp8-block") as config, with_lora(config, **settings):
        layer = build(config, ranks.experts).layer.routed_experts
        found = _reasons.of_layer(layer, _describe.describe_experts(layer), config)
    assert found == f"LoRA adapts them: {reason}"


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-q", "-rs", "-p", "no:cacheprovider", *sys.argv[2:]]))
