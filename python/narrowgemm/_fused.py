"""The norm and the activations, each in one kernel with the quantiser."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor

from narrowgemm import _operand_checks as checks
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import find_format, scale_grid
from narrowgemm._leading import Shape, leading_shape, merge, restore
from narrowgemm._operand import Description, Operand, assemble
from narrowgemm._operand_quantize import quantize, require_values
from narrowgemm._operation import operation, widen_e8m0
from narrowgemm._options import Options
from narrowgemm._quantize import new_scales
from narrowgemm._steps import Activation, RMSNorm, activation_members, find_activation, norm_members

_run_rms_norm = operation("rms_norm")
_run_activate = operation("activate")

_PLAIN_CODE = 0  # Of `ng_format`.


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    gemma: bool = ...,
    residual: None = None,
    format: None = None,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    gemma: bool = ...,
    residual: None = None,
    format: str,
    scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Operand: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    gemma: bool = ...,
    residual: Tensor,
    format: None = None,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    gemma: bool = ...,
    residual: Tensor,
    format: str,
    scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> tuple[Operand, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    gemma: bool = False,
    residual: Tensor | None = None,
    format: str | None = None,
    scale: Tensor | None = None,
    pow2_scales: bool = False,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor | Operand | tuple[Tensor | Operand, Tensor]:
    """Compute `x / sqrt(mean(x * x) + eps) * weight` along the last dimension, and quantise it.

    The result is found in float32 and rounded once to the dtype of `x`, and that is what is
    quantised. So `format` gives the bits of `quantize` after the plain call.

    Args:
        x: `[..., K]`; bfloat16, float16 or float32, with any strides.
        weight: `[K]`, of any of those dtypes.
        eps: Is added to the mean.
        gemma: Multiplies by `1 + weight`.
        residual: Like `x`, to which it is added first. The norm reads the rounded sum.
        format: As for `quantize`. It takes no further kernel for "fp8-group", "fp8-group32",
            "fp8-token", or "fp8-tensor" with a scale.
        scale: For "fp8-tensor", a static scale: one element on the device of `x`.
        pow2_scales: For FP8, rounds each scale up to a power of two.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: This call's own settings.

    Returns:
        A tensor like `x`, or with `format` an `Operand`. With `residual`, a pair of that and the
        new tensor `x + residual`.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    x, leading = _rows(x)
    step = norm_members(RMSNorm(weight, eps, gemma), x, residual, leading)
    shape = (*leading, x.shape[1])
    result = _run(_run_rms_norm, x, step, shape, format, scale, pow2_scales, kernel, options)
    return result if residual is None else (result, restore(step[2], leading))


@overload
def activate(
    x: Tensor,
    activation: Activation | str = ...,
    *,
    format: None = None,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Tensor: ...
@overload
def activate(
    x: Tensor,
    activation: Activation | str = ...,
    *,
    format: str,
    scale: Tensor | None = ...,
    pow2_scales: bool = ...,
    kernel: str | None = ...,
    options: Options | None = ...,
) -> Operand: ...
def activate(
    x: Tensor,
    activation: Activation | str = "swiglu",
    *,
    format: str | None = None,
    scale: Tensor | None = None,
    pow2_scales: bool = False,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor | Operand:
    """Compute the activation of the gate times up, and quantise it. It rounds as `rms_norm` does.

    Args:
        x: `[..., 2 * K]`, the gate's half first, or `[..., K]` for an activation without a gate;
            bfloat16, float16 or float32, with any strides.
        activation: An `Activation`, or the name of one.
        format: As for `rms_norm`.
        scale: Likewise.
        pow2_scales: Likewise.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: This call's own settings.

    Returns:
        `[..., K]`: a tensor of the dtype of `x`, or with `format` an `Operand`.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    activation = find_activation("activation", activation)
    x, leading = _rows(x)
    step = activation_members(activation)
    shape = (*leading, x.shape[1] if activation.name == "relu2" else x.shape[1] // 2)
    return _run(_run_activate, x, step, shape, format, scale, pow2_scales, kernel, options)


def _rows(x: Tensor) -> tuple[Tensor, Shape]:
    require_values("x", x)
    leading = leading_shape("x", x)
    return x if x.ndim == 2 else merge("x", x, leading), leading


def _run(
    run: Callable[..., None],
    x: Tensor,
    step: tuple[Any, ...],
    shape: Shape,
    format: str | None,
    scale: Tensor | None,
    pow2_scales: bool,
    kernel: str | None,
    options: Options | None,
) -> Tensor | Operand:
    """Run a step on rows, for a result of `shape`."""
    row = None if format is None else find_format(format)
    granularity = row.granularity if row and row.scales == "float32" else None
    if scale is not None and granularity != "tensor":
        raise InvalidArgumentError(f'format is {format!r}; with a scale it should be "fp8-tensor"')
    if format is None and pow2_scales:
        raise InvalidArgumentError("pow2_scales is True; without a format it should be False")
    rows = (x.shape[0], shape[-1])
    if format is None or row is None or (granularity not in ("group", "row") and scale is None):
        values = x.new_empty(rows)
        run(x, *step, values, None, None, _PLAIN_CODE, False, kernel, options)
        values = values.view(shape)
        if format is None:
            return values
        return quantize(values, format, pow2_scales=pow2_scales, options=options)

    codes = x.new_empty(rows, dtype=torch.float8_e4m3fn)
    grid = scale_grid(row, shape, (0, 0))
    if scale is None:
        scale = new_scales(x, (rows[0], grid[-1]), granularity)
        run(x, *step, codes, scale, None, row.code, bool(pow2_scales), kernel, options)
        scale = scale.view(grid)
    else:
        checks.require_tensor("scale", scale, x)
        scale = widen_e8m0(scale)
        run(x, *step, codes, None, scale, row.code, bool(pow2_scales), kernel, options)
        scale = scale.reshape(()).expand(grid)
    return assemble(Description(format), codes.view(shape), scale)
