"""Who runs a layer: what SGLang's settings have to say, and the record that the layer keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import (
    get_lora,
    get_model,
    get_parallel,
    get_platform,
    get_server_args,
)
from torch import Tensor
from torch.nn import Module

from narrowgemm.integrations import _routing
from narrowgemm.integrations._routing import Function
from narrowgemm.integrations.backend import Summary

# The others read tensors that were saved or sent in the layout of SGLang's own kernels.
_CHECKPOINT_LOADERS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "instanttensor",
    "layered",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)
_FLAGS = {
    "fp8_gemm_runner_backend": "--fp8-gemm-backend",
    "fp4_gemm_runner_backend": "--fp4-gemm-backend",
    "moe_runner_backend": "--moe-runner-backend",
    "speculative_moe_runner_backend": "--speculative-moe-runner-backend",
}
_FROZEN = "_derived_weight_cache_error"
_REARRANGED = (
    "narrowgemm has rearranged this model's scales, so its weights cannot be updated in place; "
    "restart the server on the new checkpoint"
)
_DENSE_PRODUCTS = ("fp8_gemm_nt", "fp8_scaled_mm")
_GROUPED_PRODUCTS = (
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
)


@dataclass(frozen=True)
class Decision:
    """A layer has a `call` if it is ours, and else a `refusal`."""

    kind: str
    refusal: str | None
    call: Any = None


# Of a method, its freshly loaded layer, and a function that does SGLang's own work on the weights.
Judge = Callable[[Any, Any, Callable[[], None]], Decision]


def decide(name: str, judge: Judge, original: Function, method: Any, layer: Any) -> None:
    """The hook on `process_weights_after_loading` in the class `name`."""
    progress = "not begun"

    def process() -> None:
        nonlocal progress
        progress = "begun"
        original(method, layer)
        progress = "done"

    if is_rearranged(layer):
        return
    # A subclass has a kernel or a layout of its own, and a later call follows a weight update.
    if type(method).__name__ != name or hasattr(layer, "_narrowgemm"):
        process()
        return
    try:
        layer._narrowgemm = judge(method, layer, process)
    except AttributeError as error:  # An import cannot show that a layer's attribute has moved.
        if progress == "begun":
            raise
        layer._narrowgemm = Decision("quantised", f"this release has changed them ({error})")
        if progress == "not begun":
            process()


def call_of(layer: Module | None) -> Any:
    """What runs the layer, if it is ours."""
    decision = getattr(layer, "_narrowgemm", None)
    return None if decision is None else decision.call


def has_lora() -> bool:
    """Whether the server takes adapters."""
    return bool(get_lora().enable_lora or get_lora().lora_paths)


def users_choice(field: str) -> str | None:
    """The flag as a refusal, if it is given. SGLang's own choices go elsewhere than this record."""
    value = getattr(get_server_args(), field)
    return None if value in (None, "auto") else f"{_FLAGS[field]} is {value}"


def layout_refusal() -> str | None:
    """Why scales must have the layout that SGLang would give them, if they must."""
    model = get_model()
    if model.load_format not in _CHECKPOINT_LOADERS:
        return f"--load-format is {model.load_format}"
    if model.weight_cache_mode != "off":
        return f"--weight-cache-mode is {model.weight_cache_mode}"
    if get_platform().is_blackwell:
        return "SGLang fuses other kernels with them on Blackwell"
    return None


def discard(module: Module, name: str, tensor: Tensor) -> None:
    """The `store` for tensors that are already as we read them."""


def forbid_updates(layer: Any) -> None:
    """SGLang then refuses to load new weights, whose scales would land in the wrong places."""
    setattr(layer, _FROZEN, _REARRANGED)


def is_rearranged(layer: Any) -> bool:
    """Whether the layer holds tensors as we have prepared them."""
    return getattr(layer, _FROZEN, None) == _REARRANGED


def conclude(engine: str, model: Module) -> None:
    """Say which layers of a loaded model are ours, and leave the others' GEMMs to SGLang."""
    summary = Summary(engine)
    for layer in model.modules():
        if (decision := getattr(layer, "_narrowgemm", None)) is not None:
            summary.note(decision.kind, decision.refusal)
        elif isinstance(layer, (LinearBase, FusedMoE)) and layer.quant_method is not None:
            method = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
            if not method.startswith("Unquantized"):
                kind = "linear" if isinstance(layer, LinearBase) else "expert"
                summary.note(kind, f"they run on {method}")
    summary.publish(is_first_rank=get_parallel().tp_rank == 0)
    _routing.give_back(*_DENSE_PRODUCTS)
    if users_choice("moe_runner_backend"):
        _routing.give_back(*_GROUPED_PRODUCTS)
