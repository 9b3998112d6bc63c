"""Conversions to and from scaled FP8."""

from typing import Literal

import torch
from torch import Tensor

from narrowgemm._operation import operation

Granularity = Literal["block", "group", "row", "tensor"]

# The values of ng_granularity and ng_scale_rule.
_GRANULARITIES = {"block": 0, "group": 1, "row": 2, "tensor": 3}
_AMAX, _FLOORED_AMAX = 0, 1

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_MAX_DIMS = 3  # Of the library's tensors; further leading dimensions are merged.

_run_quantize = operation("quantize_fp8")
_run_quantize_with_scale = operation("quantize_fp8_with_scale")
_run_dequantize = operation("dequantize_fp8")


def check_block_size(name: str, size: int) -> None:
    """Refuse a block size before it is used to size the scales."""
    if not isinstance(size, int) or size not in _BLOCK_SIZES:
        raise RuntimeError(f"{name} is {size!r}; it should be a power of two from 16 to 256")


def _scale_shape(name: str, x: Tensor, granularity: str, block_size: int) -> tuple[int, ...]:
    if granularity not in _GRANULARITIES:
        raise RuntimeError(
            f'granularity is {granularity!r}; it should be "block", "group", "row" or "tensor"'
        )
    if granularity == "tensor":
        return ()
    shape = x.shape
    if len(shape) < (2 if granularity == "block" else 1):
        wanted = "[..., M, K]" if granularity == "block" else "[..., K]"
        raise RuntimeError(f"{name} has shape {list(shape)}; it should be {wanted}")
    if granularity == "row":
        return (*shape[:-1], 1)
    check_block_size("block_size", block_size)
    across = (shape[-1] + block_size - 1) // block_size
    if granularity == "group":
        return (*shape[:-1], across)
    return (*shape[:-2], (shape[-2] + block_size - 1) // block_size, across)


def _merged(x: Tensor) -> Tensor:
    """`x` with one to three dimensions."""
    if x.ndim > _MAX_DIMS:
        return x.flatten(0, -_MAX_DIMS)
    return x if x.ndim else x.unsqueeze(0)


def _token_major_strides(shape: tuple[int, ...]) -> list[int]:
    """Strides under which all tokens' scales of one group are dense and start on 16 bytes."""
    strides = []
    tokens = 1
    for extent in reversed(shape[:-1]):
        strides.append(tokens)
        tokens *= extent
    return [*reversed(strides), (tokens + 3) // 4 * 4]


def quantize_matrix_like_deep_gemm(
    x: Tensor, granularity: Granularity, block_size: int, pow2_scales: bool
) -> tuple[Tensor, Tensor]:
    """Quantise with DeepGEMM's scale rule, into row-major scales."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(_scale_shape("x", x, granularity, block_size), dtype=torch.float32)
    code = _GRANULARITIES[granularity]
    _run_quantize(x, codes, scale, code, block_size, _FLOORED_AMAX, pow2_scales, None)
    return codes, scale


def _check_given_scale(scale: Tensor, granularity: str, pow2_scales: bool) -> None:
    if not isinstance(scale, Tensor):
        raise RuntimeError(f"scale is {scale!r}; it should be a float32 tensor of one element")
    if granularity != "tensor":
        raise RuntimeError(f'granularity is "{granularity}"; with a scale it should be "tensor"')
    if pow2_scales:
        raise RuntimeError("pow2_scales is True; it should be False, as a given scale is kept")


def quantize_fp8(
    x: Tensor,
    granularity: Granularity,
    *,
    block_size: int = 128,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    kernel: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Find FP8 codes and float32 scales such that `x` is about `codes * scale`.

    A scale is the largest magnitude among its elements over 448, or 1 if that is 0. A code is
    `x / scale`, rounded to nearest even and held to +-448. A NaN or an infinity spoils only the
    elements that share its scale. Every device gives the same bits.

    Args:
        x: `[..., M, K]` (or `[K]`, except per block), float32, bfloat16 or float16, with any
            strides.
        granularity: What shares a scale, with `b` for `block_size`:
            "block", `b` x `b` elements, with scales `[..., ceil(M / b), ceil(K / b)]`;
            "group", `b` elements of a row, with scales `[..., M, ceil(K / b)]` that have stride 1
            along M, as the GEMM reads them best;
            "row", with scales `[..., M, 1]`;
            "tensor", with a scale of no dimensions.
        block_size: A power of two from 16 to 256.
        pow2_scales: Rounds each scale up to a power of two.
        scale: Per tensor, one float32 element on the device of `x`, to use as the scale.
        kernel: Forces a kernel, by its name or by a label from `explain`.

    Returns:
        The codes, as contiguous `float8_e4m3fn` of the shape of `x`, and the scales.

    Raises:
        RuntimeError: An argument is wrong.
    """
    shape = _scale_shape("x", x, granularity, block_size)
    source = _merged(x)
    reshaped = source.ndim != x.ndim
    codes = source.new_empty(source.shape, dtype=torch.float8_e4m3fn)
    if scale is not None:
        _check_given_scale(scale, granularity, pow2_scales)
        _run_quantize_with_scale(source, scale, codes, kernel)
        return codes.view(x.shape) if reshaped else codes, scale

    merged_shape = _scale_shape("x", source, granularity, block_size) if reshaped else shape
    if granularity == "group":
        strides = _token_major_strides(merged_shape)
        scale = x.new_empty_strided(merged_shape, strides, dtype=torch.float32)
    else:
        scale = x.new_empty(merged_shape, dtype=torch.float32)
    code = _GRANULARITIES[granularity]
    _run_quantize(source, codes, scale, code, block_size, _AMAX, bool(pow2_scales), kernel)
    return (codes.view(x.shape), scale.view(shape)) if reshaped else (codes, scale)


def dequantize_fp8(
    codes: Tensor,
    scale: Tensor,
    granularity: Granularity,
    *,
    block_size: int = 128,
    out_dtype: torch.dtype = torch.float32,
    kernel: str | None = None,
) -> Tensor:
    """Multiply each code by its scale in float32, and round the product to `out_dtype`.

    Args:
        codes: `float8_e4m3fn`, with any strides.
        scale: float32, of the shape that `quantize_fp8` returns, with any strides.
        granularity: As in `quantize_fp8`.
        block_size: As in `quantize_fp8`.
        out_dtype: float32, bfloat16 or float16.
        kernel: Forces a kernel, by its name or by a label from `explain`.

    Returns:
        A contiguous tensor of the shape of `codes`.

    Raises:
        RuntimeError: An argument is wrong.
    """
    shape = _scale_shape("codes", codes, granularity, block_size)
    if out_dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise RuntimeError(f"out_dtype is {out_dtype}; it should be float32, bfloat16 or float16")
    # Merging would hide leading dimensions that differ but have the same product.
    if codes.ndim > _MAX_DIMS and granularity != "tensor" and scale.shape != shape:
        raise RuntimeError(f"scale has shape {list(scale.shape)}; it should be {list(shape)}")
    source = _merged(codes)
    reshaped = source.ndim != codes.ndim
    out = source.new_empty(source.shape, dtype=out_dtype)
    scale = _merged(scale) if reshaped else scale
    _run_dequantize(source, scale, out, _GRANULARITIES[granularity], block_size, kernel)
    return out.view(codes.shape) if reshaped else out
