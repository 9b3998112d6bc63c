"""NVFP4: the product, the quantiser and the layouts of the scales."""

from typing import Literal

import torch
from torch import Tensor

from narrowgemm._gemm import _output
from narrowgemm._nvfp4_check import check_on_first_use, run_nvfp4_gemm
from narrowgemm._operation import operation

ScaleLayout = Literal["128x4", "8x4", "linear"]

BLOCK = 16
_LAYOUTS = {"128x4": 0, "8x4": 1, "linear": 2}  # The values of ng_scale_layout.
_TILE_ROWS = {"128x4": 128, "8x4": 8}

_run_quantize = operation("quantize_nvfp4")
_run_dequantize = operation("dequantize_nvfp4")
_run_convert = operation("convert_nvfp4_scales")


def _layout_code(name: str, layout: str) -> int:
    if layout not in _LAYOUTS:
        raise RuntimeError(f'{name} is {layout!r}; it should be "128x4", "8x4" or "linear"')
    return _LAYOUTS[layout]


def as_bytes(codes: Tensor) -> Tensor:
    """Packed codes as the library takes them."""
    return codes.view(torch.uint8) if codes.dtype == torch.float4_e2m1fn_x2 else codes


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise RuntimeError(f"{name} has shape {list(shape)}; it should be a matrix or a batch")


def _scale_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """For elements of `shape`."""
    rows, columns = shape[-2], shape[-1] // BLOCK
    if layout != "linear":
        tile = _TILE_ROWS[layout]
        rows, columns = (rows + tile - 1) // tile * tile, (columns + 3) // 4 * 4
    return (*shape[:-2], rows, columns)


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
) -> Tensor:
    """Compute `alpha * x @ w.mT + bias` from NVFP4 weights, and NVFP4 or 16-bit activations.

    An NVFP4 element counts as its code times its block's scale, so the global scales belong in
    `alpha`. Sums are FP32 and the result is rounded once. K is a multiple of 16.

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

    Returns:
        `out`, or a new tensor.

    Raises:
        RuntimeError: An argument is wrong. Nothing has been written.
    """
    x, w = as_bytes(x), as_bytes(w)
    x_layout = _layout_code("x_scale_layout", x_scale_layout)
    w_layout = _layout_code("w_scale_layout", w_scale_layout)
    out = _output(x, w, out, out_dtype, x.dtype if x.dtype == torch.float16 else torch.bfloat16)
    on_device, on_host = (alpha, 1.0) if isinstance(alpha, Tensor) else (None, alpha)
    if x_scale is not None:
        check_on_first_use(x)
    run_nvfp4_gemm(
        x, x_scale, w, w_scale, on_device, bias, out, on_host, x_layout, w_layout, kernel
    )
    return out


def quantize_nvfp4(
    x: Tensor,
    global_scale: Tensor | float,
    *,
    layout: ScaleLayout = "128x4",
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Find E2M1 codes and E4M3 scales such that `x` is about `code * scale / global_scale`.

    Every device gives the same bits.

    Args:
        x: `[R, K]` or `[B, R, K]` with K a multiple of 16; float32, bfloat16, float16 or
            `float8_e4m3fn`, with any strides.
        global_scale: By convention `2688 / x.abs().max()`. A number, or float32 on the device of
            `x` with one element or one for each row.
        layout: Of the scales. "linear" is `[R, K / 16]`, as in checkpoints. "128x4" and "8x4" are
            tiles of that many rows and columns, padded with zeros.
        kernel: Forces a kernel, by its name or by a label from `explain`.

    Returns:
        The codes, two to a byte with even k in the low nibble, and the scales. Both are uint8.

    Raises:
        RuntimeError: An argument is wrong.
    """
    code = _layout_code("layout", layout)
    shape = x.shape
    _check_rank("x", shape)
    codes = x.new_empty((*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scale = x.new_empty(_scale_shape(shape, layout), dtype=torch.uint8)
    _run_quantize(x, _as_tensor(global_scale, x), codes, scale, code, kernel)
    return codes, scale


def dequantize_nvfp4(
    codes: Tensor,
    scale: Tensor,
    global_scale: Tensor | float | None = None,
    *,
    layout: ScaleLayout = "128x4",
    out_dtype: torch.dtype = torch.float32,
    kernel: str | None = None,
) -> Tensor:
    """Compute `code * scale / global_scale` in float32, and round it to `out_dtype`.

    Args:
        codes: `[R, K / 2]` or `[B, R, K / 2]`, with any strides.
        scale: Their scales.
        global_scale: As in `quantize_nvfp4`; 1 if None.
        layout: As in `quantize_nvfp4`.
        out_dtype: float32, bfloat16 or float16.
        kernel: Forces a kernel, by its name or by a label from `explain`.

    Raises:
        RuntimeError: An argument is wrong.
    """
    code = _layout_code("layout", layout)
    _check_rank("codes", codes.shape)
    if out_dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise RuntimeError(f"out_dtype is {out_dtype}; it should be float32, bfloat16 or float16")
    out = codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=out_dtype)
    divisor = None if global_scale is None else _as_tensor(global_scale, codes)
    _run_dequantize(as_bytes(codes), scale, divisor, out, code, kernel)
    return out


def convert_nvfp4_scales(
    scale: Tensor, shape: tuple[int, ...], layout: ScaleLayout, out_layout: ScaleLayout
) -> Tensor:
    """Copy scales into another layout, with zeros for its padding.

    Args:
        scale: uint8 or `float8_e4m3fn`, which the result keeps.
        shape: Of the elements that the scales belong to: `(R, K)` or `(B, R, K)`.
        layout: That of `scale`, as in `quantize_nvfp4`.
        out_layout: That of the result.

    Raises:
        RuntimeError: An argument is wrong.
    """
    source, target = _layout_code("layout", layout), _layout_code("out_layout", out_layout)
    if len(shape) not in (2, 3) or min(shape) < 0 or shape[-1] % BLOCK:
        raise RuntimeError(
            f"shape is {list(shape)}; it should be [R, K] or [B, R, K] with K a multiple of 16"
        )
    out = scale.new_empty(_scale_shape(shape, out_layout))
    batch = shape[0] if len(shape) == 3 else 1
    _run_convert(scale, out, batch, shape[-2], shape[-1] // BLOCK, source, target, None)
    return out
