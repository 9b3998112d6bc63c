"""Makes an operand of any format from values."""

import math

import torch
from torch import Tensor

from narrowgemm import _nibbles
from narrowgemm import _operand_checks as checks
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import find_format, scale_grid
from narrowgemm._nvfp4 import quantize_nvfp4
from narrowgemm._nvfp4_layouts import ScaleLayout, layout_code, scale_shape
from narrowgemm._operand import Description, Operand, assemble, for_each_row
from narrowgemm._options import Options
from narrowgemm._quantize import quantize_fp8

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_GROUP = 128
_NVFP4_MAX = 448.0 * 6.0  # The largest scale times the largest code.
_LARGEST = torch.finfo(torch.float32).max


def require_values(name: str, x: Tensor) -> None:
    """Refuse all but a tensor that can be quantised."""
    checks.require_tensor(name, x)
    if x.dtype not in _DTYPES:
        raise InvalidArgumentError(
            f"{name} has dtype {x.dtype}; it should be bfloat16, float16 or float32"
        )


def quantize(
    x: Tensor,
    format: str,
    *,
    scale: Tensor | None = None,
    pow2_scales: bool = False,
    global_scale: Tensor | float | None = None,
    scale_layout: ScaleLayout | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    options: Options | None = None,
) -> Operand:
    """Quantise weights or activations, on their device and without synchronising.

    Each matrix of a stack is quantised as it would be alone.

    Args:
        x: `[..., R, K]` or `[K]`; bfloat16, float16 or float32, with any strides.
        format: "fp8-block" has a scale for each 128 x 128 weights, and "fp8-group" for each 128
            elements of a row; "fp8-block32" and "fp8-group32" have 32 for 128. "fp8-channel" for
            weights and "fp8-token" for activations have one for each row, and "fp8-tensor" one for
            each matrix. "nvfp4" has one for each 16 elements of a row, and a global scale for each
            matrix. "mxfp4" and "mxfp8" have a power of two for each 32 elements of a row. "int4"
            has a scale for each group of a row: float16 if `x` is, and otherwise bfloat16.
        scale: For "fp8-tensor", a static scale: one element on the device of `x`.
        pow2_scales: For FP8, rounds each scale up to a power of two.
        global_scale: For NVFP4: a number, or float32 with one element or one for each matrix. By
            default 2688 over the matrix's largest magnitude.
        scale_layout: For 4 bits: "128x4" (the default, which the tuned kernels read), "8x4" or
            "linear".
        group_size: For INT4: a multiple of 32 that divides K, or -1 for the whole row. By default
            the first of 128, 64 and 32 that does.
        symmetric: Without it, each group of INT4 has a zero point of its own.
        options: This call's own settings.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    row = find_format(format)
    require_values("x", x)
    checks.check_shape("x", x.shape, format, row)
    if format != "int4" and (group_size is not None or not symmetric):
        checks.require_unused(format, group_size=group_size)
        raise InvalidArgumentError(f'symmetric is False; with "{format}" it should be True')
    if row.granularity is None:
        checks.require_unused(format, scale=scale, pow2_scales=pow2_scales or None)
        layout = "128x4" if scale_layout is None else scale_layout
        if format == "nvfp4":
            return _to_nvfp4(x, global_scale, layout, options)
        checks.require_unused(format, global_scale=global_scale)
        layout_code("scale_layout", layout)
        if format == "mxfp4":
            linear = assemble(Description(format, "linear"), *_nibbles.quantize_mxfp4(x))
        else:
            size = math.gcd(x.shape[-1], _GROUP) if group_size is None else group_size
            size = checks.checked_group_size(size, x.shape[-1], row)
            description = Description(format, "linear", group_size=size)
            linear = assemble(description, *_nibbles.quantize_int4(x, size, symmetric))
        return linear.to_layout(layout)

    if global_scale is not None or scale_layout is not None:
        checks.require_unused(format, global_scale=global_scale, scale_layout=scale_layout)
    if row.granularity != "tensor":
        checks.require_unused(format, scale=scale)
        pow2_scales = pow2_scales or row.scales == "e8m0"
        codes, scale = quantize_fp8(
            x, row.granularity, block_size=row.extent[1], pow2_scales=pow2_scales, options=options
        )
        if row.scales == "e8m0":
            scale = (scale.view(torch.int32) >> 23).to(torch.uint8).contiguous()
    elif x.ndim > 2 and scale is None:
        codes, scale = quantize_fp8(x.flatten(-2), "row", pow2_scales=pow2_scales, options=options)
        codes, scale = codes.view(x.shape), scale.unsqueeze(-1)
    else:
        codes, scale = quantize_fp8(
            x, "tensor", scale=scale, pow2_scales=pow2_scales, options=options
        )
        scale = scale.float().reshape(()).expand(scale_grid(row, x.shape, (0, 0)))
    return assemble(Description(format), codes, scale)


def _to_nvfp4(
    x: Tensor, given: Tensor | float | None, layout: ScaleLayout, options: Options | None
) -> Operand:
    layout_code("scale_layout", layout)
    global_scale = _global_scale(x) if given is None else checks.checked_global_scale(given, x)
    codes = x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8)
    # As floating point, the scales carry the mark that refuses a derivative by x.
    scale = x.new_empty(scale_shape(x.shape, layout), dtype=torch.float8_e4m3fn)
    factors = for_each_row(global_scale, x)
    quantize_nvfp4(x, factors, layout=layout, out=(codes, scale), options=options)
    return assemble(Description("nvfp4", layout), codes, scale, global_scale)


def _global_scale(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_ones(x.shape[:-2], dtype=torch.float32)
    amax = torch.linalg.vector_norm(x.detach(), torch.inf, (-2, -1)[-x.ndim :]).double()
    # Only this division is exact everywhere: a plain number is multiplied by a reciprocal, and
    # compiled code approximates in float32.
    ratio = torch.full_like(amax, _NVFP4_MAX) / amax
    return torch.where(amax == 0, 1, ratio.clamp(max=_LARGEST)).float()
