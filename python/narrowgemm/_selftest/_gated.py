"""The self-test's layers whose first GEMM applies the activation."""

from collections.abc import Iterator

import torch

import narrowgemm as ng
from narrowgemm._expert_checker import LayerReference
from narrowgemm._selftest._case import Case, bind, gaussian

_TOKENS, _HIDDEN, _INNER = 270, 384, 256


def _layer(device: torch.device, operation: str, format: str, experts: int) -> Case:
    """Return an expert layer, or for one expert an MLP."""
    x = gaussian(_TOKENS, _HIDDEN).bfloat16()
    weights, ids = gaussian(_TOKENS, experts).softmax(1).topk(min(experts, 2))
    gate_up = ng.quantize(gaussian(experts, 2 * _INNER, _HIDDEN) / 20, format)
    down = ng.quantize(gaussian(experts, _HIDDEN, _INNER) / 16, format)
    tokens = ng.quantize(x, "fp8-group" if format == "fp8-block" else "fp8-token")
    values = ng.Operand.dequantize
    reference = LayerReference(
        values(tokens),
        ids,
        weights,
        experts,
        lambda expert: (values(gate_up[expert]).double(), values(down[expert]).double()),
    )
    if experts == 1:
        run = bind(device, ng.mlp, x, gate_up[0], down[0])
    else:
        run = bind(device, ng.moe, x, ids, weights, gate_up, down)
    name = f"{format}, {experts} experts"
    return Case(operation, name, run, lambda outs: reference.fault(outs[0]), kernels="sm90_gated")


def cases(device: torch.device) -> Iterator[Case]:
    """Return an MLP in each format, and an expert layer."""
    yield _layer(device, "fp8_block_gemm", "fp8-block", 1)
    yield _layer(device, "fp8_scaled_gemm", "fp8-channel", 1)
    yield _layer(device, "fp8_block_gemm", "fp8-block", 3)
