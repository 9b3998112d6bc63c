"""Hooks on SGLang's three dense products and twelve LoRA kernels."""

import importlib

import torch
from torch import Tensor

from narrowgemm._gemm import gemm
from narrowgemm._options import Options
from narrowgemm.compat import sglang as ours
from narrowgemm.integrations import _report, _routing

_GEMM = "sglang.kernels.ops.gemm"
_LORA = "sglang.kernels.ops.lora.dense"
_HALVES = (torch.bfloat16, torch.float16)
_INVARIANT = Options(batch_invariant=True)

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


def _tiny_gemm_bf16(
    x: Tensor, w: Tensor, out: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Speculative decoding needs a token's gates to round alike in batches of any size."""
    return gemm(x, w, out=out, out_dtype=out_dtype, options=_INVARIANT)


def _is_16_bit(x: Tensor, w: Tensor, *args: object, **kwargs: object) -> bool:
    return w.dtype == x.dtype


def hooks() -> dict[str, _routing.Function]:
    """By their targets, for the operations that this release has."""
    found = {name: list(filter(_exists, targets)) for name, targets in _TARGETS.items()}
    taken = [name for name in found if found[name]]
    log = _report.logger()
    log.info("SGLang: took over %d of %d operations: %s", len(taken), len(found), ", ".join(taken))
    if missing := [name for name in found if not found[name]]:
        log.warning("SGLang: found no place to hook %s", ", ".join(missing))

    def hook(name: str) -> _routing.Function:
        if name == "dsv3_router_gemm":
            return _routing.hook(name, _tiny_gemm_bf16, _is_16_bit)
        suits = _lora_suits if name in _LORA_MODULES else None
        return _routing.hook(name, getattr(ours, name), suits)

    return {target: hook(name) for name, targets in found.items() for target in targets}
