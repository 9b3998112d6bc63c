"""Gives SGLang's adapters to the layers that are ours. SGLang keeps their pools and its batches."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe import MoeRunnerBackend
from sglang.srt.runtime_context import get_lora, get_parallel
from torch import Tensor

from narrowgemm._lora import Factors, Segments
from narrowgemm.compat.sglang._lora_batch import by_chunks
from narrowgemm.integrations._routing import Function
from narrowgemm.integrations._sglang import _decision, _linear
from narrowgemm.integrations.backend import first_fault, first_reason
from narrowgemm.integrations.backend._adapters import always_takes_pools, lora_refusal
from narrowgemm.integrations.backend._summary import say

_LORA = "sglang.srt.lora"
_ADAPT_LINEAR = f"{_LORA}.backend.base_backend:BaseLoRABackend.forward_with_base"
_WRAP_EXPERTS = f"{_LORA}.layers:FusedMoEWithLoRA.__init__"
_NEEDED = {
    _ADAPT_LINEAR: ("layer", "x", "lora_a", "lora_b", "output_offset", "all_reduce"),
    _WRAP_EXPERTS: ("base_layer",),
    f"{_LORA}.lora_moe_runners": ("get_is_capture_mode",),
    f"{_LORA}.lora_moe_runners:LoRAInfo": (
        "down_lora_a_weights",
        "down_lora_b_weights",
        "gate_up_lora_a_weights",
        "gate_up_lora_b_weights",
        "has_active_lora",
        "token_lora_mapping",
    ),
    "sglang.srt.layers.moe.moe_runner.runner:MoeRunner.run": ("lora_info",),
    "sglang.srt.server_args:ServerArgs": ("lora_backend", "max_device_loras"),
}
_DEFAULT_BACKEND = "csgmv"
_LAYERS = (
    "ColumnParallelLinearWithLoRA",
    "MergedColumnParallelLinearWithLoRA",
    "QKVParallelLinearWithLoRA",
    "ReplicatedLinearWithLoRA",
    "RowParallelLinearWithLoRA",
)


def refusal(experts: int = 1) -> str | None:
    """Why SGLang should run the adapters apart from our layers, if it should."""
    lora = get_lora()
    if reason := lora_refusal(getattr(lora, "max_device_loras", 1), experts):
        return reason
    if fault := first_fault(_NEEDED):
        return f"SGLang's LoRA has changed: {fault}"
    backend = lora.lora_backend
    return None if backend == _DEFAULT_BACKEND else f"--lora-backend is {backend}"


def experts_refusal(layer: Any) -> str | None:
    """Why LoRA keeps an expert layer from us, if it does."""
    targets = get_lora().lora_target_modules or ["all"]
    if not _decision.has_lora() or not {"all", "down_proj"} & set(targets):
        return None
    runner = getattr(layer.runner_backend, "value", None)
    reason = refusal(layer.num_local_experts) or first_reason(
        (runner not in ("marlin", "triton"), f"SGLang has chosen {runner} for this model"),
        (layer.moe_runner_config.gemm1_alpha, "its pool interleaves gate and up"),
        (layer.num_fused_shared_experts, "its pool has no place for shared experts"),
    )
    return reason and f"LoRA may adapt them: {reason}"


def hooks(engine: str) -> dict[str, Function]:
    """For a server whose model has loaded, and is not yet wrapped. It is told who runs LoRA."""
    if not _decision.has_lora():
        return {}
    reason = refusal()
    verdict = f"left the LoRA layers: {reason}" if reason else "took the adapters of our layers"
    say(f"{engine}: {verdict}", is_first_rank=get_parallel().tp_rank == 0)
    return {} if reason else {_ADAPT_LINEAR: _adapt_linear, _WRAP_EXPERTS: _wrap_experts}


def _adapt_linear(
    original: Function,
    backend: Any,
    layer: Any,
    x: Any,
    base_fn: Function,
    lora_a: Tensor,
    lora_b: Tensor,
    output_offset: Tensor,
    *args: Any,
    all_reduce: Function | None = None,
    **kwargs: Any,
) -> Any:
    """A rank adds its share of the update to its own sums, which saves an all-reduce."""
    base, kind = layer.base_layer, type(layer).__name__
    call = _decision.call_of(base)
    if (
        call is None
        or kind not in _LAYERS
        or kwargs
        or backend.name != _DEFAULT_BACKEND
        or not (isinstance(x, Tensor) and x.ndim == 2 and x.dtype == lora_a.dtype)
        or lora_b.shape[1] != sum(getattr(base, "output_partition_sizes", [base.output_size]))
    ):
        given = layer, x, base_fn, lora_a, lora_b, output_offset
        return original(backend, *given, *args, all_reduce=all_reduce, **kwargs)

    info = backend.batch_info
    starts, lengths, slots, ranks, permutation, count = by_chunks(info, x)
    is_later_rank = kind.startswith("Row") and getattr(base.tp_group, "rank_in_group", 0) > 0
    out = call(
        _linear.tensors_of(call, base),
        x,
        None if base.skip_bias_add or is_later_rank else base.bias,
        lora=Factors(lora_a, lora_b, info.scalings, output_offset, ranks),
        adapters=Segments(starts, lengths, slots, permutation, count),
    )
    return out if all_reduce is None else all_reduce(out)


def _wrap_experts(
    original: Function, wrapper: Any, base_layer: Any, *args: Any, **kwargs: Any
) -> None:
    """The wrapper would reach for Marlin's tensors, so it is shown a layer that runs on Triton."""
    call = _decision.call_of(base_layer)
    if call is None or not _decision.is_rearranged(base_layer):
        original(wrapper, base_layer, *args, **kwargs)
        return
    runner, method = base_layer.runner, base_layer.quant_method
    base_layer.runner = SimpleNamespace(runner_backend=MoeRunnerBackend.TRITON)
    method.get_triton_quant_info = lambda layer: SimpleNamespace(
        w13_weight=call.gate_up.operand(layer).codes
    )
    try:
        original(wrapper, base_layer, *args, **kwargs)
    finally:
        base_layer.runner = runner
        del method.get_triton_quant_info


@functools.cache
def _constants(slots: int, rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """SGLang has scaled B, and padded every adapter of experts with zeros to the pool's rank."""
    ones = torch.ones(slots, dtype=torch.float32, device=device)
    return ones, torch.full_like(ones, rank, dtype=torch.int32)


def expert_adapters(info: Any, x: Tensor) -> dict[str, Any]:
    """The keywords of `moe` for a `LoRAInfo`, or for None."""
    if info is None:
        return {}
    from sglang.srt.lora.lora_moe_runners import get_is_capture_mode

    a, b = info.gate_up_lora_a_weights, info.gate_up_lora_b_weights
    scalings, ranks = _constants(len(b), b.shape[-1], b.device)  # Made in the eager warm-up.
    if not (info.has_active_lora or get_is_capture_mode() or always_takes_pools()):
        return {}
    slots = info.token_lora_mapping[: len(x)]
    if len(slots) < len(x):  # The rest is padding.
        slots = torch.nn.functional.pad(slots, (0, len(x) - len(slots)), value=-1)
    down = info.down_lora_a_weights, info.down_lora_b_weights
    return {
        "gate_up_lora": Factors(a, b, scalings, None, ranks),
        "down_lora": Factors(*down, scalings, None, ranks),
        "adapters": slots,
    }
