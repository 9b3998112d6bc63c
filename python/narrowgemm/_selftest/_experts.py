"""The self-test's routing, and its expert layers with more than SwiGLU."""

from collections.abc import Iterator
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm._expert_checker import LayerReference
from narrowgemm._route_checker import RouteReference
from narrowgemm._selftest._case import Case, bind, gaussian

_TOKENS = 19


def _routing(device: torch.device, name: str, experts: int, top_k: int, **rule: Any) -> Case:
    logits = gaussian(_TOKENS, experts).bfloat16()
    reference = RouteReference(logits, top_k, **rule)
    run = bind(device, ng.route, logits, top_k, **rule)
    return Case("route", name, run, lambda outs: reference.fault(*outs))


def _layer(device: torch.device, activation: ng.Activation) -> Case:
    experts, hidden, inner = 4, 160, 96
    rows = inner if activation.name == "relu2" else 2 * inner
    x = gaussian(_TOKENS, hidden).bfloat16()
    weights, ids = gaussian(_TOKENS, experts).softmax(1).topk(2)
    gate_up = (gaussian(experts, rows, hidden) / hidden**0.5).bfloat16()
    down = (gaussian(experts, hidden, inner) / inner**0.5).bfloat16()
    terms: dict[str, Any] = {"activation": activation, "gate_up_bias": gaussian(experts, rows)}
    terms["down_bias"] = gaussian(experts, hidden)
    reference = LayerReference(
        x,
        ids,
        weights,
        experts,
        lambda e: (gate_up[e].double(), down[e].double()),
        x.dtype,
        **terms,
    )
    run = bind(device, ng.moe, x, ids, weights, gate_up, down, **terms)
    name = f"{activation.name} with biases"
    return Case("moe", name, run, lambda outs: reference.fault(outs[0]), forceable=False)


def cases(device: torch.device) -> Iterator[Case]:
    """Return each kind of routing, and layers with and without a gate."""
    yield _routing(device, "softmax", 128, 8)
    yield _routing(device, "softmax of all", 60, 4, renormalize=False, shared_experts=1)
    for scoring, experts, groups in (("sigmoid", 256, 8), ("sqrt-softplus", 384, 1)):
        rule = {"selection_bias": gaussian(experts) / 8, "top_groups": (groups + 1) // 2}
        yield _routing(device, scoring, experts, 6, scoring=scoring, groups=groups, **rule)
    yield _layer(device, ng.Activation("gpt-oss", interleaved=True))
    yield _layer(device, ng.Activation("relu2"))
