"""The self-test's norms and activations."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._selftest._case import Case, bind, gaussian
from narrowgemm._step_checker import StepReference, exact_step
from narrowgemm._steps import FUNCTIONS

_ROWS, _K = 19, 400
_WIDTHS = {None: 0, "fp8-group": 128, "fp8-token": _K}


def _case(device: torch.device, x: Tensor, step: ng.RMSNorm | ng.Activation, format: Any) -> Case:
    reference = StepReference(exact_step(x, step), x.dtype)
    is_norm = isinstance(step, ng.RMSNorm)
    function: Any = ng.rms_norm if is_norm else ng.activate

    def call(*arguments: Any, kernel: str | None) -> Any:
        result = function(*arguments, format=format, kernel=kernel)
        return result if format is None else (result.codes, result.scale)

    def check(outputs: Sequence[Tensor]) -> str | None:
        if format is None:
            return reference.check_values(outputs[0])
        return reference.check_quantized(outputs[0], outputs[1], _WIDTHS[format])

    run = bind(device, call, x, step.weight if isinstance(step, ng.RMSNorm) else step)
    name = f"{getattr(step, 'name', 'norm')} of {x.dtype} to {format or 'the same'}"
    return Case("rms_norm" if is_norm else "activate", name, run, check)


def cases(device: torch.device) -> Iterator[Case]:
    """Return the norm and SwiGLU from each type to each format, and the other activations."""
    x = gaussian(_ROWS, 2 * _K) * 3
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for format in _WIDTHS:
            norm = ng.RMSNorm(gaussian(_K).to(dtype))
            yield _case(device, x[:, :_K].contiguous().to(dtype), norm, format)
            yield _case(device, x.to(dtype), ng.Activation("swiglu"), format)
    for name in FUNCTIONS:
        activation = ng.Activation(name, interleaved=name != "relu2")
        yield _case(device, x.bfloat16(), activation, "fp8-group")
