"""Conversions to and from scaled FP8."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import Shape, merge, merge_output, require_apart, restore
from narrowgemm._operation import operation
from narrowgemm._options import Options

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
        raise InvalidArgumentError(
            f"{name} is {size!r}; it should be a power of two from 16 to 256"
        )


def _scale_shape(name: str, x: Tensor, granularity: str, block_size: int) -> tuple[int, ...]:
    if granularity not in _GRANULARITIES:
        raise InvalidArgumentError(
            f'granularity is {granularity!r}; it should be "block", "group", "row" or "tensor"'
        )
    if granularity == "tensor":
        return ()
    shape = x.shape
    if len(shape) < (2 if granularity == "block" else 1):
        wanted = "[..., M, K]" if granularity == "block" else "[..., K]"
        raise InvalidArgumentError(f"{name} has shape {list(shape)}; it should be {wanted}")
    if granularity == "row":
        return (*shape[:-1], 1)
    check_block_size("block_size", block_size)
    across = (shape[-1] + block_size - 1) // block_size
    if granularity == "group":
        return (*shape[:-1], across)
    return (*shape[:-2], (shape[-2] + block_size - 1) // block_size, across)


def _batch_of(x: Tensor) -> tuple[Shape, int]:
    """What to merge in a tensor of no or too many dimensions, and how many dimensions follow."""
    return tuple(x.shape[:-2]), min(x.ndim, 2)


def output_pair(out: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Check that a quantiser's `out` is two tensors."""
    is_pair = isinstance(out, (tuple, list)) and len(out) == 2
    if not is_pair or not all(isinstance(each, Tensor) for each in out):
        raise InvalidArgumentError("out should be a pair of tensors, (codes, scale)")
    return out[0], out[1]


def values_dtype(out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """Check and return the dtype of a dequantiser's result."""
    if out is not None and out_dtype is not None and out_dtype != out.dtype:
        raise InvalidArgumentError(
            f"out has dtype {out.dtype}; it should match out_dtype, {out_dtype}"
        )
    if out_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise InvalidArgumentError(
            f"out_dtype is {out_dtype}; it should be float32, bfloat16 or float16"
        )
    return out_dtype or torch.float32


def _token_major_strides(shape: tuple[int, ...]) -> list[int]:
    """Strides under which all tokens' scales of one group are dense and start on 16 bytes."""
    strides = []
    tokens = 1
    for extent in reversed(shape[:-1]):
        strides.append(tokens)
        tokens *= extent
    return [*reversed(strides), (tokens + 3) // 4 * 4]


def new_scales(x: Tensor, shape: Shape, granularity: Granularity | None) -> Tensor:
    """Allocate scales on the device of `x`, as the GEMM reads them best."""
    if granularity == "group":
        return x.new_empty_strided(shape, _token_major_strides(shape), dtype=torch.float32)
    return x.new_empty(shape, dtype=torch.float32)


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
        raise InvalidArgumentError(
            f"scale is {scale!r}; it should be a float32 tensor of one element"
        )
    if granularity != "tensor":
        raise InvalidArgumentError(
            f'granularity is "{granularity}"; with a scale it should be "tensor"'
        )
    if pow2_scales:
        raise InvalidArgumentError(
            "pow2_scales is True; it should be False, as a given scale is kept"
        )


def _quantize_with_scale(
    x: Tensor,
    scale: Tensor,
    out: tuple[Tensor, Tensor] | None,
    kernel: str | None,
    options: Options | None,
) -> tuple[Tensor, Tensor]:
    if out is None:
        out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scale
    codes, copy = out
    if copy is not scale:
        if copy.dtype != torch.float32 or copy.numel() != 1 or copy.device != x.device:
            raise InvalidArgumentError(
                f"the scale of out has shape {list(copy.shape)} and dtype {copy.dtype}, on "
                f"{copy.device}; it should be one element of float32, on {x.device}"
            )
        require_apart("scale", copy, {"x": x, "codes": codes})
    _run_quantize_with_scale(x, scale, codes, kernel, options)
    if copy is not scale:
        copy.copy_(scale.reshape(copy.shape))
    return out


def quantize_fp8(
    x: Tensor,
    granularity: Granularity,
    *,
    block_size: int = 128,
    pow2_scales: bool = False,
    scale: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    kernel: str | None = None,
    options: Options | None = None,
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
        scale: Per tensor, one element of float32 or `float8_e8m0fnu` on the device of `x`, to use
            as the scale.
        out: The codes and the scales to write into, with any strides.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        The codes, as `float8_e4m3fn` of the shape of `x`, and the scales. New codes are contiguous.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    shape = _scale_shape("x", x, granularity, block_size)
    if out is not None:
        out = output_pair(out)
    if not 0 < x.ndim <= _MAX_DIMS:
        (batch, kept), per_tensor, parts = _batch_of(x), granularity == "tensor", None
        if out is not None:
            others = {"x": x, "scale": out[1]}
            parts = merge_output("codes", out[0], batch, others, kept), out[1]
            if not per_tensor:
                parts = parts[0], merge_output("scale", out[1], batch, {"x": x, "codes": out[0]}, 2)
        codes, scale = quantize_fp8(
            merge("x", x, batch, kept),
            granularity,
            block_size=block_size,
            pow2_scales=pow2_scales,
            scale=scale,
            out=parts,
            kernel=kernel,
            options=options,
        )
        given = (None, None) if out is None else out
        codes = restore(codes, batch, given[0])
        return codes, scale if per_tensor else restore(scale, batch, given[1])
    if scale is not None:
        _check_given_scale(scale, granularity, pow2_scales)
        return _quantize_with_scale(x, scale, out, kernel, options)

    if out is not None:
        codes, scale = out
    else:
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        scale = new_scales(x, shape, granularity)
    code = _GRANULARITIES[granularity]
    _run_quantize(x, codes, scale, code, block_size, _AMAX, bool(pow2_scales), kernel, options)
    return codes, scale


def dequantize_fp8(
    codes: Tensor,
    scale: Tensor,
    granularity: Granularity,
    *,
    block_size: int = 128,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Multiply each code by its scale in float32, and round the product to `out_dtype`.

    Args:
        codes: `float8_e4m3fn`, with any strides.
        scale: float32 or `float8_e8m0fnu`, of the shape that `quantize_fp8` returns.
        granularity: As in `quantize_fp8`.
        block_size: As in `quantize_fp8`.
        out: Of the shape of `codes`, to write into.
        out_dtype: float32 (the default), bfloat16 or float16.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new contiguous tensor of the shape of `codes`.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    _scale_shape("codes", codes, granularity, block_size)
    dtype = values_dtype(out, out_dtype)
    if not 0 < codes.ndim <= _MAX_DIMS:
        batch, kept = _batch_of(codes)
        inputs = {"codes": codes, "scale": scale}
        values = dequantize_fp8(
            merge("codes", codes, batch, kept),
            scale if granularity == "tensor" else merge("scale", scale, batch, kept),
            granularity,
            block_size=block_size,
            out=None if out is None else merge_output("out", out, batch, inputs, kept),
            out_dtype=out_dtype,
            kernel=kernel,
            options=options,
        )
        return restore(values, batch, out)
    if out is None:
        out = codes.new_empty(codes.shape, dtype=dtype)
    _run_dequantize(codes, scale, out, _GRANULARITIES[granularity], block_size, kernel, options)
    return out
