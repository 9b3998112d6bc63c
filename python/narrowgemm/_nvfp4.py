"""NVFP4: the product and the quantiser."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._gemm import _output
from narrowgemm._leading import Shape, leading_shape, merge, merge_output, restore
from narrowgemm._nvfp4_check import check_on_first_use, run_nvfp4_gemm
from narrowgemm._nvfp4_layouts import BLOCK as BLOCK
from narrowgemm._nvfp4_layouts import (
    ScaleLayout,
    check_layout,
    deliver_scales,
    layout_code,
    scale_shape,
    scale_target,
)
from narrowgemm._operation import operation
from narrowgemm._options import Options
from narrowgemm._quantize import output_pair, values_dtype

_RANKS = (2, 3)  # Those that the library takes: a matrix, or a batch of them.

_run_quantize = operation("quantize_nvfp4")
_run_dequantize = operation("dequantize_nvfp4")
_run_convert = operation("convert_nvfp4_scales")


def as_bytes(codes: Tensor) -> Tensor:
    """Packed codes as the library takes them."""
    return codes.view(torch.uint8) if codes.dtype == torch.float4_e2m1fn_x2 else codes


def _batch_of(name: str, x: Tensor) -> tuple[Shape, int]:
    """What to merge in a tensor of another rank, and how many dimensions follow."""
    return leading_shape(name, x)[:-1], min(x.ndim, 2)


def _merge_scales(name: str, scale: Tensor, batch: Shape, kept: int, layout: str) -> Tensor:
    if layout == "linear":
        return merge(name, scale, batch, kept)
    # Tiles are bytes in any shape, but a shape that shows a batch should show the right one.
    return scale if scale.ndim <= 2 else merge(name, scale, batch, kept=2)


def _merge_factor(name: str, factor: Tensor, batch: Shape, kept: int) -> Tensor:
    return factor.reshape(1) if factor.numel() == 1 else merge(name, factor, batch, kept)


def _as_tensor(global_scale: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(global_scale, Tensor):
        return global_scale
    return like.new_full((), global_scale, dtype=torch.float32)


def nvfp4_gemm(
    x: Tensor,
    x_scale: Tensor | None,
    w: Tensor,
    w_scale: Tensor,
    *,
    alpha: Tensor | float = 1.0,
    bias: Tensor | None = None,
    x_scale_layout: ScaleLayout = "128x4",
    w_scale_layout: ScaleLayout = "128x4",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `alpha * x @ w.mT + bias` from NVFP4 weights, and NVFP4 or 16-bit activations.

    An NVFP4 element counts as its code times its block's scale, so the global scales belong in
    `alpha`. Sums are FP32 and the result is rounded once. K is a multiple of 16. The batch has
    any number of dimensions, and `x` may be a single row without M.

    Args:
        x: `[M, K / 2]` packed codes, or `[M, K]` in bfloat16 or float16; either may follow a batch.
        x_scale: The scales of packed codes, else None.
        w: `[N, K / 2]` packed codes, or one such matrix for each of the batch.
        w_scale: Its scales, as uint8 or `float8_e4m3fn`.
        alpha: `1 / (G_x * G_w)`, or `1 / G_w` with 16-bit `x`. A number, or float32 on the
            operands' device with one element or one for each of the batch.
        bias: `[N]`.
        x_scale_layout: As in `quantize_nvfp4`.
        w_scale_layout: Likewise.
        out: `[M, N]`, after the batch, to write into.
        out_dtype: bfloat16, float16 or float32. By default float16 if `x` is, else bfloat16.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    x, w = as_bytes(x), as_bytes(w)
    x_layout = layout_code("x_scale_layout", x_scale_layout)
    w_layout = layout_code("w_scale_layout", w_scale_layout)
    check_layout("w_scale", w_scale, w_scale_layout)
    if x_scale is not None:
        check_layout("x_scale", x_scale, x_scale_layout)
    if x.ndim not in _RANKS:
        batch, kept = _batch_of("x", x)
        inputs = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias}
        if x_scale is not None:
            x_scale = _merge_scales("x_scale", x_scale, batch, kept, x_scale_layout)
        if batch and w.ndim > 2:
            w = merge("w", w, batch, kept)
            w_scale = _merge_scales("w_scale", w_scale, batch, kept, w_scale_layout)
        product = nvfp4_gemm(
            merge("x", x, batch, kept),
            x_scale,
            w,
            w_scale,
            alpha=_merge_factor("alpha", alpha, batch, 0) if isinstance(alpha, Tensor) else alpha,
            bias=bias,
            x_scale_layout=x_scale_layout,
            w_scale_layout=w_scale_layout,
            out=None if out is None else merge_output("out", out, batch, inputs, kept),
            out_dtype=out_dtype,
            kernel=kernel,
            options=options,
        )
        return restore(product, batch, out)
    if out is None or out_dtype is not None:
        out = _output(x, w, out, out_dtype, x.dtype if x.dtype == torch.float16 else torch.bfloat16)
    on_device, on_host = (alpha, 1.0) if isinstance(alpha, Tensor) else (None, alpha)
    if x_scale is not None:
        check_on_first_use(x)
    run_nvfp4_gemm(
        x, x_scale, w, w_scale, on_device, bias, out, on_host, x_layout, w_layout, kernel, options
    )
    return out


def quantize_nvfp4(
    x: Tensor,
    global_scale: Tensor | float,
    *,
    layout: ScaleLayout = "128x4",
    out: tuple[Tensor, Tensor] | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> tuple[Tensor, Tensor]:
    """Find E2M1 codes and E4M3 scales such that `x` is about `code * scale / global_scale`.

    Every device gives the same bits.

    Args:
        x: `[..., R, K]` or `[K]`, with K a multiple of 16; float32, bfloat16, float16 or
            `float8_e4m3fn`, with any strides.
        global_scale: By convention `2688 / x.abs().max()`. A number, or float32 on the device of
            `x` with one element or one for each row.
        layout: Of the scales. "linear" is `[R, K / 16]`, as in checkpoints. "128x4" and "8x4" are
            tiles of that many rows and columns, padded with zeros for each matrix.
        out: The codes and the scales to write into, with any strides. Tiled scales may be flat.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        The codes, two to a byte with even k in the low nibble, and the scales. New ones are uint8.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    code = layout_code("layout", layout)
    shape, factor = x.shape, _as_tensor(global_scale, x)
    if not shape:
        raise InvalidArgumentError("x has shape []; it should be [..., K]")
    if out is None:
        codes = x.new_empty((*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
        scale = target = x.new_empty(scale_shape(shape, layout), dtype=torch.uint8)
        # Decode's case. The padding gives these scales a size of their own, so they need no note.
        if len(shape) == 2 and layout == "128x4" and not is_dynamo_compiling() and shape[0] <= 120:
            _run_quantize(x, factor, codes, scale, code, kernel, options)
            return codes, scale
    else:
        codes, scale = output_pair(out)
        others = {"x": x, "global_scale": factor, "codes": codes}
        target = scale_target("scale", scale, shape, layout, others)
    if len(shape) in _RANKS:
        _run_quantize(x, factor, as_bytes(codes), target, code, kernel, options)
        return codes, deliver_scales(target, scale, layout)

    (batch, kept), packed, scales = _batch_of("x", x), as_bytes(codes), target
    rows = merge_output("codes", packed, batch, {"x": x, "scale": scale}, kept)
    if layout == "linear":
        scales = merge_output("scale", target, batch, {"x": x, "codes": codes}, kept)
    elif batch:
        scales = target.view(-1)
    factor = _merge_factor("global_scale", factor, batch, kept - 1)
    _run_quantize(merge("x", x, batch, kept), factor, rows, scales, code, kernel, options)
    restore(rows, batch, packed)
    if layout == "linear":
        restore(scales, batch, target)
    return codes, deliver_scales(target, scale, layout)


def dequantize_nvfp4(
    codes: Tensor,
    scale: Tensor,
    global_scale: Tensor | float | None = None,
    *,
    layout: ScaleLayout = "128x4",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `code * scale / global_scale` in float32, and round it to `out_dtype`.

    Args:
        codes: `[..., R, K / 2]` or `[K / 2]`, with any strides.
        scale: Their scales.
        global_scale: As in `quantize_nvfp4`; 1 if None.
        layout: As in `quantize_nvfp4`.
        out: `[..., R, K]`, to write into.
        out_dtype: float32 (the default), bfloat16 or float16.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    code, dtype = layout_code("layout", layout), values_dtype(out, out_dtype)
    check_layout("scale", scale, layout)
    codes = as_bytes(codes)
    divisor = None if global_scale is None else _as_tensor(global_scale, codes)
    if codes.ndim not in _RANKS:
        batch, kept = _batch_of("codes", codes)
        inputs = {"codes": codes, "scale": scale, "global_scale": divisor}
        values = dequantize_nvfp4(
            merge("codes", codes, batch, kept),
            _merge_scales("scale", scale, batch, kept, layout),
            None if divisor is None else _merge_factor("global_scale", divisor, batch, kept - 1),
            layout=layout,
            out=None if out is None else merge_output("out", out, batch, inputs, kept),
            out_dtype=out_dtype,
            kernel=kernel,
            options=options,
        )
        return restore(values, batch, out)
    if out is None:
        out = codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=dtype)
    _run_dequantize(codes, scale, divisor, out, code, kernel, options)
    return out


def convert_nvfp4_scales(
    scale: Tensor,
    shape: tuple[int, ...],
    layout: ScaleLayout,
    out_layout: ScaleLayout,
    *,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Copy scales into another layout, with zeros for its padding.

    Args:
        scale: uint8 or `float8_e4m3fn`, which the result keeps.
        shape: Of the elements that the scales belong to: `(..., R, K)` or `(K,)`.
        layout: That of `scale`, as in `quantize_nvfp4`.
        out_layout: That of the result.
        out: To write into, as in `quantize_nvfp4`.
        options: Settings for this call alone.

    Raises:
        InvalidArgumentError: An argument is wrong.
    """
    source_code, out_code = layout_code("layout", layout), layout_code("out_layout", out_layout)
    if not shape or min(shape) < 0 or shape[-1] % BLOCK:
        raise InvalidArgumentError(
            f"shape is {list(shape)}; it should be [..., K] with K a multiple of 16"
        )
    check_layout("scale", scale, layout)
    if out is None:
        out = target = scale.new_empty(scale_shape(shape, out_layout))
    else:
        target = scale_target("out", out, shape, out_layout, {"scale": scale})
    batch, kept, merged = tuple(shape[:-2]), min(len(shape), 2), target
    merges_target = len(shape) not in _RANKS and target.ndim == len(shape)
    if merges_target:
        merged = merge_output("out", target, batch, {"scale": scale}, kept)
    if len(shape) not in _RANKS:
        scale = _merge_scales("scale", scale, batch, kept, layout)
    sizes = math.prod(batch), shape[-2] if kept == 2 else 1, shape[-1] // BLOCK
    _run_convert(scale, merged, *sizes, source_code, out_code, None, options)
    if merges_target:
        restore(merged, batch, target)
    return deliver_scales(target, out, out_layout)
