"""Sizes past the limits in docs/api.md are refused. tests/cpp/limits_test.cpp has the C API's."""

import re

import pytest
import torch

import narrowgemm as ng
from operands import FP8
from random_calls import OPERATORS, random_call
from trials import launch

# A call that was accepted would run for hours.
pytestmark = pytest.mark.timeout(60, method="thread")

MAX_EXTENT = 2**31 - 4096
BF16 = torch.bfloat16


def expanded(dtype, *shape):
    """It takes no memory, whatever its shape."""
    return torch.zeros((), dtype=dtype).expand(shape)


def valid_calls(operator):
    return (random_call(seed, operator, m=3, n=6, k=32, rank=8) for seed in range(4))


def spelt(operator, name):
    """As an error has it, which names an operand's tensors as its members."""
    if name == "norm_weight":
        return r"norm\.weight"
    if member := re.fullmatch(r"(\w*lora)_(\w+)", name):
        return rf"{member[1]}\.(batch\.)?{member[2]}"
    if operator.endswith(("linear", "mlp", "matmul", "moe")):
        if member := re.fullmatch(r"(x|w|w_gate_up|w_down)(?:_(scale|global_scale))?", name):
            return rf"{member[1]}\.{member[2] or 'codes'}" + (f"|{name}" if name == "x" else "")
        return name
    return name.removeprefix("device_")


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("extent", [MAX_EXTENT + 1, 2**32 + 3])
def test_every_extent_has_a_limit(operator, extent):
    for call in valid_calls(operator):
        for name, tensor in call.tensors.items():
            for dim in range(tensor.ndim):
                shape = [*tensor.shape[:dim], extent, *tensor.shape[dim + 1 :]]
                blamed = f"({spelt(operator, name)})"
                with pytest.raises(RuntimeError, match=rf"^{blamed} has shape .* to {MAX_EXTENT}$"):
                    launch(operator, call.arguments | {name: expanded(tensor.dtype, *shape)})


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_count_of_elements_has_a_limit(operator):
    for call in valid_calls(operator):
        for name, tensor in call.tensors.items():
            if tensor.ndim > 1:
                vast = expanded(tensor.dtype, *[1] * (tensor.ndim - 2), 2**29, 2**28)
                words = rf"^({spelt(operator, name)}) has shape .* at most 2\^56$"
                with pytest.raises(RuntimeError, match=words):
                    launch(operator, call.arguments | {name: vast})


def experts(count=2, tokens=1, top_k=1, hidden=128):
    weights = [(count, 256, hidden), (count, hidden, 128)]
    operands = [
        each
        for groups, n, k in weights
        for each in (expanded(FP8, groups, n, k), expanded(None, groups, n // 128, k // 128))
    ]
    x = expanded(BF16, tokens, hidden)
    routing = expanded(torch.int32, tokens, top_k), expanded(None, tokens, top_k)
    ng.fp8_experts(x, *routing, *operands, out=x)


def masked(groups, rows):
    x = expanded(FP8, groups, rows, 128), expanded(None, groups, rows, 1)
    w = expanded(FP8, groups, 8, 128), expanded(None, groups, 1, 1)
    out = expanded(BF16, groups, rows, 8)
    ng.fp8_grouped_gemm(*x, *w, counts=expanded(torch.int32, groups), out=out)


def nvfp4(batch, rows, k):
    w = expanded(torch.uint8, 8, k // 2), expanded(torch.uint8, 8, k // 16)
    x = expanded(torch.uint8, batch, rows, k // 2), expanded(torch.uint8, batch, rows, k // 16)
    ng.nvfp4_gemm(*x, *w, out=expanded(BF16, batch, rows, 8))


def shrink(tokens=1, heads=1, slices=1, k=8):
    index = torch.zeros(2, dtype=torch.int32)
    arguments = {"x": expanded(BF16, tokens, heads, k), "weights": expanded(BF16, 1, slices, k)}
    arguments |= {"out": expanded(BF16, tokens, heads, slices), "slices": slices, "segments": 1}
    arguments |= {"starts": index, "lengths": None, "slots": index, "ranks": index}
    ng.explain(launch, "lora_shrink", arguments | {"permutation": None}, device="h100")


REFUSALS = {
    "experts": (lambda: experts(count=4097), "w_down has 4097 experts"),
    "choices": (lambda: experts(tokens=2**16, top_k=2**15), "expert_ids has 2147483648 elements"),
    "activations": (lambda: experts(tokens=2**28, hidden=2**21), "at most 134217728$"),
    "masked rows": (lambda: masked(2**16, 2**16), "x has 4294967296 rows in all"),
    "batched rows": (lambda: nvfp4(2**16, 2**16, 16), "x has 4294967296 rows in all"),
    "packed K": (lambda: nvfp4(1, 1, 2**31), "x has K = 2147483648"),
    "scale rows": (
        lambda: ng.convert_nvfp4_scales(expanded(torch.uint8, 0), (0, 2**32, 16), "8x4", "8x4"),
        "out has shape|rows is",
    ),
    "lora rows": (lambda: shrink(tokens=2**16, heads=2**16), r"x has 4294967296 rows.* 2\^26"),
    "lora slices": (lambda: shrink(slices=65), "slices is 65"),
    "lora depth": (lambda: shrink(k=2**24 + 8), r"at most 2\^24"),
    "lora plan": (lambda: ng.LoraPlan(expanded(torch.int32, 2**26 + 1), 2), r"adapters .* 2\^26"),
    "lora pool": (lambda: ng.LoraPool(1, 8, [8] * 65, 8), "out_features has 65"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_an_operation_s_own_limits(name):
    call, message = REFUSALS[name]
    with pytest.raises(RuntimeError, match=message):
        call()
