"""Checks of vLLM's layers against FP64, and of what the back end says of them."""

from unittest import mock

import pytest
import torch
from driving import DEVICE
from stored_layers import tokens
from vllm_ranks import EXPERTS, HIDDEN, TOP_K, route

from narrowgemm._checker import FP8_TENSOR_CORES, FP32_SUMS, Reference
from narrowgemm._expert_checker import LayerReference
from narrowgemm.integrations import _report
from narrowgemm.integrations.vllm import _absent_kernels, _takeover


@pytest.fixture(autouse=True)
def said(monkeypatch):
    """The lines of the summary, without the engine's name."""
    lines = []
    monkeypatch.setattr(
        _report.logger(), "log", lambda level, _, line: lines.append(line.partition(": ")[2])
    )
    torch.manual_seed(0)
    return lines


def routed(count):
    logits = torch.randn(count, EXPERTS, device=DEVICE)
    return tokens(count, HIDDEN).to(DEVICE), logits, *route(None, logits, TOP_K, False)


def assert_linear(out, x, values, bias=None):
    reference = Reference(x, values.to(DEVICE), bias=bias)
    verdict = reference.check(out, FP8_TENSOR_CORES if DEVICE == "cuda" else FP32_SUMS)
    assert out.dtype == x.dtype and verdict.passed, verdict


def assert_experts(layer, values, out, x, ids, weights, rank=0, count=1, **options):
    """`rank` of `count` has a slice of every expert, unless the layer has a map."""
    if layer.expert_map is not None:
        ids, rank, count = torch.where(layer.expert_map[ids] < 0, -1, ids), 0, 1

    def weights_of(expert):
        *parts, down = values[expert]
        return torch.cat([part.chunk(count)[rank] for part in parts]), down.chunk(count, 1)[rank]

    inner = torch.float8_e4m3fn if "fp8" in layer.quant_method.call.down.format else out.dtype
    reference = LayerReference(x, ids, weights, EXPERTS, weights_of, inner, **options)
    assert reference.fault(out) is None


def left(config, model, said):
    """The reason why the model's one layer stays with vLLM, which may have no kernel for it."""
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    parameters = list(map(id, model.parameters()))
    with mock.patch.object(_absent_kernels, "require_kernel"):
        _takeover.take_layers("vLLM", model, torch.device(DEVICE))
    assert methods == [getattr(module, "quant_method", None) for module in model.modules()]
    assert parameters == list(map(id, model.parameters()))
    assert said[0] == "took no layer"
    return said[1].partition(" layer: ")[2]
