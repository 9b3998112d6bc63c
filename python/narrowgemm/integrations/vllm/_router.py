"""Runs `narrowgemm.route` in place of vLLM's top-k kernel, and of the router's GEMM."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import base_router

from narrowgemm._errors import REFUSALS
from narrowgemm._options import Options
from narrowgemm._route import route
from narrowgemm.integrations.vllm._describe import is_one_of

_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt-softplus"}
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
# A router that has set any other attribute, also a later release's, follows another rule.
_UNDERSTOOD = {
    "_routing_replay_out",
    "capture_fn",
    "e_score_correction_bias",
    "global_num_experts",
    "num_expert_group",
    "renormalize",
    "routed_scaling_factor",
    "scoring_func",
    "shared_expert_weight",  # Read only beside `num_fused_shared_experts`.
    "skip_padding",
    "top_k",
    "topk_group",
}
_GATES = ("ReplicatedLinear", "GateLinear")


def _has_other_settings(router: Any) -> bool:
    settings = dict(vars(router))
    if isinstance(router, Module):  # From some release on.
        for name in vars(Module()):
            held = settings.pop(name)
            settings |= held if name in ("_parameters", "_buffers", "_modules") else {}
    others = (value for name, value in settings.items() if name not in _UNDERSTOOD)
    return any(isinstance(value, Tensor) or value for value in others)


def _rule(router: Any) -> dict[str, Any] | None:
    """The arguments of `route`, if they give exactly what this router does."""
    is_known = is_one_of(router, _ROUTERS) and router.scoring_func in _SCORINGS
    if not is_known or _has_other_settings(router):
        return None
    groups, experts = getattr(router, "num_expert_group", 1), router.global_num_experts
    if experts <= groups or experts % groups:  # vLLM then ignores some of the rule.
        return None
    return {
        "top_k": router.top_k,
        "scoring": _SCORINGS[router.scoring_func],
        "renormalize": router.renormalize,
        "groups": groups,
        "top_groups": getattr(router, "topk_group", 1),
        "scale": float(getattr(router, "routed_scaling_factor", 1)),
    }


def _plain_gate(runner: Any) -> Any:
    """The router's linear layer, if the runner calls it, and it is only a 16-bit product."""
    gate = runner.gate
    is_plain = (
        is_one_of(gate, _GATES)
        and get_current_vllm_config().lora_config is None  # LoRA may yet wrap it.
        and is_one_of(gate.quant_method, ("UnquantizedLinearMethod",))
        and not (runner._fse_fuse_gate or gate.skip_bias_add)
        and gate.weight.dtype == runner.moe_config.in_dtype
        and gate.weight.shape == (runner.router.global_num_experts, runner.moe_config.hidden_dim)
    )
    return gate if is_plain else None


def _route(
    router: Any,
    gate: Any,
    run: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    find_padding = getattr(base_router, "get_moe_padding_mask", None)  # Release 0.26 has none.
    ids, weights = run(
        router_logits,
        weight=None if gate is None else gate.weight.data,
        bias=None if gate is None else gate.bias,
        selection_bias=getattr(router, "e_score_correction_bias", None),
        padding=find_padding and find_padding(router_logits.shape[0]),
    )
    return weights, ids


def take(runner: Any, options: Options, device: torch.device) -> bool:
    """Take the routing of a loaded `MoERunner` whose experts are ours, if we have its rule."""
    rule, router = _rule(runner.router), runner.router
    if rule is None:
        return False
    gate = _plain_gate(runner)
    run: Callable[..., tuple[Tensor, Tensor]] = functools.partial(route, **rule, options=options)
    logits = torch.zeros(1, router.global_num_experts, device=device)
    is_biased = getattr(router, "e_score_correction_bias", None) is not None
    try:
        run(logits, selection_bias=logits[0] if is_biased else None)
    except REFUSALS:  # Too many experts or groups.
        return False
    router._compute_routing = functools.partial(_route, router, gate, run)
    if gate is not None:  # The tokens then stand for the logits. The module stays registered.
        vars(runner)["gate"] = lambda tokens: (tokens, None)
    return True
