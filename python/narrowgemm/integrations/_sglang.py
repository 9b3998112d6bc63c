"""The SGLang plugin, which hooks the three dense products and the twelve LoRA kernels."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from narrowgemm.integrations import _environment

_GEMM = "sglang.kernels.ops.gemm"
_LORA = "sglang.kernels.ops.lora.dense"
_HALVES = (torch.bfloat16, torch.float16)

# Their places in release 1.0.
_DENSE_TARGETS = {
    "fp8_scaled_mm": (f"{_GEMM}.fp8_scaled_mm", "sgl_kernel.fp8_scaled_mm"),
    "dsv3_fused_a_gemm": (f"{_GEMM}.dsv3_fused_a_gemm.dsv3_fused_a_gemm",),
    "dsv3_router_gemm": (f"{_GEMM}.tiny_gemm.tiny_gemm_bf16",),
}
_LORA_MODULES = {
    "sgemm_lora_a_fwd": "sgemm_lora_a",
    "sgemm_lora_b_fwd": "sgemm_lora_b",
    "qkv_lora_b_fwd": "qkv_lora_b",
    "gate_up_lora_b_fwd": "gate_up_lora_b",
    "embedding_lora_a_fwd": "embedding_lora_a",
    "chunked_sgmv_lora_shrink_forward": "chunked_sgmv_shrink",
    "chunked_sgmv_lora_expand_forward": "chunked_sgmv_expand",
    "chunked_embedding_lora_a_forward": "chunked_embedding_lora_a",
    "step_a_q_fwd": "kv_b_lora_absorbed",
    "step_b_q_fwd": "kv_b_lora_absorbed",
    "step_a_v_fwd": "kv_b_lora_absorbed",
    "step_b_v_fwd": "kv_b_lora_absorbed",
}
_TARGETS = _DENSE_TARGETS | {
    name: (f"{_LORA}.{module}.{name}",) for name, module in _LORA_MODULES.items()
}


def _lora_suits(*args: object, **kwargs: object) -> bool:
    """In a compiled graph, whether all values have one 16-bit dtype. Eager calls just try."""
    if not torch.compiler.is_dynamo_compiling():
        return True
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return dtypes[0] in _HALVES and all(dtype == dtypes[0] for dtype in dtypes)


def _exists(target: str) -> bool:
    module, _, name = target.rpartition(".")
    try:
        return callable(getattr(importlib.import_module(module), name, None))
    except Exception:  # Then SGLang cannot call it either.
        return False


@functools.cache
def _register_hooks() -> None:
    # SGLang loads this module whenever narrowgemm is installed, so the rest waits until here.
    from narrowgemm.compat import sglang as ours
    from narrowgemm.integrations import _report, _routing

    def tiny_gemm_bf16(
        x: Tensor, w: Tensor, out: Tensor | None = None, *, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return ours.dsv3_router_gemm(x, w, out_dtype, out)

    log = _report.logger()
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    source = hooks.HookSource("narrowgemm", "narrowgemm")
    found = {name: list(filter(_exists, targets)) for name, targets in _TARGETS.items()}
    for name, targets in found.items():
        for target in targets:
            function = tiny_gemm_bf16 if target.endswith("tiny_gemm_bf16") else getattr(ours, name)
            hook = _routing.hook(name, function, _lora_suits if name in _LORA_MODULES else None)
            hooks.HookRegistry.register(target, hook, hooks.HookType.AROUND, source=source)
    taken = [name for name in found if found[name]]
    log.info("SGLang: took over %d of %d operations: %s", len(taken), len(found), ", ".join(taken))
    if missing := [name for name in found if not found[name]]:
        log.warning("SGLang: found no place to hook %s", ", ".join(missing))


def register() -> None:
    """The entry point in the group `sglang.srt.plugins`."""
    if _environment.is_active():
        _register_hooks()


def attach(hook_registry: Any) -> None:
    """Register just before SGLang applies its hooks, even if it finds no entry point of ours."""
    registry = hook_registry.HookRegistry
    apply_hooks = registry.apply_hooks.__func__

    def register_and_apply(cls: type) -> None:
        try:
            _register_hooks()
        except Exception:  # As SGLang treats a plugin that raises.
            hook_registry.logger.exception("narrowgemm could not register its hooks")
        apply_hooks(cls)

    registry.apply_hooks = classmethod(register_and_apply)
