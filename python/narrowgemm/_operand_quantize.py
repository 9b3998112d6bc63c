"""Makes an operand of any format from values."""

import torch
from torch import Tensor

from narrowgemm import _operand_checks as checks
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import find_format, scale_grid
from narrowgemm._nvfp4 import quantize_nvfp4
from narrowgemm._nvfp4_layouts import ScaleLayout, layout_code, scale_shape
from narrowgemm._operand import Operand, assemble, for_each_row
from narrowgemm._options import Options
from narrowgemm._quantize import quantize_fp8

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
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
            matrix.
        scale: For "fp8-tensor", a static scale: one element on the device of `x`.
        pow2_scales: For FP8, rounds each scale up to a power of two.
        global_scale: For NVFP4: a number, or float32 with one element or one for each matrix. By
            default 2688 over the matrix's largest magnitude.
        scale_layout: For NVFP4: "128x4" (the default, which the tuned kernels read), "8x4" or
            "linear".
        options: This call's own settings.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    row = find_format(format)
    require_values("x", x)
    checks.check_shape("x", x.shape, format, row)
    if row.granularity is None:
        checks.require_unused(format, scale=scale, pow2_scales=pow2_scales or None)
        layout = "128x4" if scale_layout is None else scale_layout
        return _to_nvfp4(x, global_scale, layout, options)

    if global_scale is not None or scale_layout is not None:
        checks.require_unused(format, global_scale=global_scale, scale_layout=scale_layout)
    if row.granularity != "tensor":
        checks.require_unused(format, scale=scale)
        codes, scale = quantize_fp8(
            x, row.granularity, block_size=row.extent[1], pow2_scales=pow2_scales, options=options
        )
    elif x.ndim > 2 and scale is None:
        codes, scale = quantize_fp8(x.flatten(-2), "row", pow2_scales=pow2_scales, options=options)
        codes, scale = codes.view(x.shape), scale.unsqueeze(-1)
    else:
        codes, scale = quantize_fp8(
            x, "tensor", scale=scale, pow2_scales=pow2_scales, options=options
        )
        scale = scale.float().reshape(()).expand(scale_grid(row, x.shape, (0, 0)))
    return assemble((format, None, (0, 0)), codes, scale)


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
    return assemble(("nvfp4", layout, (0, 0)), codes, scale, global_scale)


def _global_scale(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_ones(x.shape[:-2], dtype=torch.float32)
    amax = torch.linalg.vector_norm(x.detach(), torch.inf, (-2, -1)[-x.ndim :]).double()
    # Only this division is exact everywhere: a plain number is multiplied by a reciprocal, and
    # compiled code approximates in float32.
    ratio = torch.full_like(amax, _NVFP4_MAX) / amax
    return torch.where(amax == 0, 1, ratio.clamp(max=_LARGEST)).float()
