"""Checkpoints that an earlier `narrowgemm quantize` wrote load to the values that they hold."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import narrowgemm as ng
import tiny_models as tiny

FOLDER = Path(__file__).parent / "data" / "7019ec1"
KINDS = ("ragged", "gpt2", "mixtral", "gpt_oss", "llama4", "llava")
CASES = [*((kind, format) for kind in KINDS for format in tiny.FORMATS), ("qwen3_5", "nvfp4")]


def decode(tensors, kind, format):
    """The wide tensors, laid out as transformers stores this kind of model."""
    values = tiny.decode(tensors)
    if kind == "gpt2" and format == "nvfp4":
        return {k: v.T if f"{k}_packed" in tensors else v for k, v in values.items()}
    if kind == "llama4" and format != "fp8-block":
        experts = "model.layers.0.feed_forward.experts"
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            rows = [[values.pop(f"{experts}.{e}.{x}_proj.weight") for x in parts] for e in (0, 1)]
            values[f"{experts}.{stack}"] = torch.stack([torch.cat(each).T for each in rows])
    return values


@pytest.mark.parametrize(("kind", "format"), CASES)
def test_every_weight_has_its_value(kind, format):
    folder = FOLDER / f"{kind}-{format}"
    tensors, settings = tiny.read(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    wide = getattr(transformers, settings["architectures"][0])(config).eval().requires_grad_(False)
    expected = tiny.load_wide(decode(tensors, kind, format), wide)

    model = ng.from_pretrained(folder, dtype=torch.float32)
    actual = tiny.widened(model, wide)
    tiny.assert_same_weights(actual, expected)
    assert tiny.distance(tiny.logits(model), tiny.logits(expected)) < 0.08
    layers = " ".join(tiny.narrow_layers(model))
    assert ("vision_tower" in layers) == (kind == "llava")
    has_experts = kind in ("mixtral", "llama4") or (kind, format) == ("gpt_oss", "fp8-block")
    assert bool(re.search(r"\.experts\b", layers)) == has_experts
    if kind == "qwen3_5":
        attention = model.model.layers[0].linear_attn
        assert attention.in_proj_qkv.weight_global_scale != attention.in_proj_z.weight_global_scale
