"""The linear layer: a quantiser and a GEMM in one call."""

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._formats import PLAIN, formats_that_meet
from narrowgemm._matmul import _format_of, matmul
from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import quantize
from narrowgemm._options import Options


def linear(
    x: Tensor,
    w: Operand | Tensor,
    *,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    activations: str | None = None,
    input_scale: Tensor | None = None,
    pow2_scales: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Quantise `x` as the weights need it, and compute `x @ w.T + bias + addend`."""
    if out is None and out_dtype is None:
        x = autocast(x) if any_autocast() else x
        out_dtype = x.dtype
    if activations is None:
        activations = formats_that_meet(_format_of("w", w))[0]
        if input_scale is not None:
            activations = "nvfp4" if activations == PLAIN else "fp8-tensor"
    tokens: Operand | Tensor = x.bfloat16() if x.dtype == torch.float32 else x
    rows = x.reshape(-1, x.shape[-1])
    if activations == "nvfp4":
        tokens = quantize(rows, activations, global_scale=input_scale, options=options)
    elif activations != PLAIN:
        tokens = quantize(
            rows, activations, scale=input_scale, pow2_scales=pow2_scales, options=options
        )
    result = matmul(
        tokens,
        w,
        bias=bias,
        addend=None if addend is None else addend.reshape(*tokens.shape[:-1], w.shape[0]),
        out_dtype=out_dtype if out is None else out.dtype,
        kernel=kernel,
        options=options,
    ).view(*x.shape[:-1], w.shape[0])
    return result if out is None else out.copy_(result)
