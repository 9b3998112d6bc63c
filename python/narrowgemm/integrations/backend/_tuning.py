"""Asks the planner whether weights would run on kernels that are tuned for their device."""

import functools

import torch
from torch import Tensor

from narrowgemm._errors import UnsupportedError
from narrowgemm._explain import explain
from narrowgemm._formats import FORMATS, PLAIN, formats_that_meet, scale_grid
from narrowgemm._matmul import matmul
from narrowgemm._operand import Operand, map_tensors
from narrowgemm._registry import Device, device_info, kernels
from narrowgemm.integrations import _environment, _routing

_TOKENS = (1, 1024)  # Decoding and prefill run different kernels.
# In prefill these take longer than cuBLAS does in 16 bits, so they would slow a server down.
_SLOW_FORMATS = ("int4", "mxfp8", "fp8-block32")


@functools.cache
def _tuned_kernels() -> frozenset[str]:
    return frozenset(k.name for k in kernels() if k.min_capability and "portable" not in k.tags)


def _blank(like: Tensor) -> Tensor:
    """The planner reads no element, so this memory is never touched."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _tokens(count: int, weights: Operand, dtype: torch.dtype) -> Operand | Tensor:
    format, shape = formats_that_meet(weights.format)[0], (count, weights.shape[-1])
    if format == PLAIN:
        return torch.empty(shape, dtype=dtype, device="cpu")
    row = FORMATS[format]
    scale = torch.empty(scale_grid(row, shape, (0, 0)), dtype=torch.float32, device="cpu")
    return Operand(torch.empty(shape, dtype=row.dtype, device="cpu"), scale, format)


def require_tuned(outline: Operand, dtype: torch.dtype, device: Device) -> None:
    """Refuse weights that no kernel takes or, unless we are forced, that no fast one does."""
    is_forced = _environment.is_forced()
    if not is_forced and not _routing.is_tuned(device_info(device).capability):
        raise UnsupportedError("this device has no tuned kernels, and --force is not given")
    if not is_forced and outline.format in _SLOW_FORMATS:
        raise UnsupportedError("our kernels for them are slow in prefill, and --force is not given")
    is_stack = outline.ndim > 2
    weights = map_tensors(outline[:2] if is_stack else outline, _blank)
    for count in _TOKENS:
        offsets = torch.empty(len(weights), dtype=torch.int32, device="cpu") if is_stack else None
        x = _tokens(count, weights, dtype)
        plan = explain(matmul, x, weights, offsets=offsets, out_dtype=dtype, device=device)
        if not is_forced and plan.kernel not in _tuned_kernels():
            n, k = weights.shape[-2:]
            raise UnsupportedError(f"no tuned kernel takes N = {n}, K = {k}")
