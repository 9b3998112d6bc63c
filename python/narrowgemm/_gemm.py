"""Matrix products."""

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import Shape, leading_shape, merge, merge_output, restore
from narrowgemm._operation import operation
from narrowgemm._options import Options

_OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

run_fp8_block_gemm = operation("fp8_block_gemm")
_run_fp8_scaled_gemm = operation("fp8_scaled_gemm")
_run_gemm = operation("gemm")


def _output(
    x: Tensor, w: Tensor, out: Tensor | None, out_dtype: torch.dtype | None, default: torch.dtype
) -> Tensor:
    """Return `out`, or a new tensor for `x @ w.T`."""
    if out is not None:
        if out_dtype is not None and out_dtype != out.dtype:
            raise InvalidArgumentError(
                f"out has dtype {out.dtype}; it should match out_dtype, {out_dtype}"
            )
        return out
    dtype = out_dtype or default
    if dtype not in _OUTPUT_DTYPES:
        raise InvalidArgumentError(
            f"out_dtype is {dtype}; it should be bfloat16, float16 or float32"
        )
    x_shape, w_shape = x.shape, w.shape
    if len(x_shape) == 2 == len(w_shape):  # Slicing a shape is slow.
        return x.new_empty((x_shape[0], w_shape[0]), dtype=dtype)
    # An operand of the wrong rank is left for the library to refuse.
    return x.new_empty((*x_shape[:-1], w_shape[-2]) if len(w_shape) > 1 else (), dtype=dtype)


def _merge_token_scales(x_scale: Tensor, leading: Shape) -> Tensor:
    if x_scale.numel() == 1:
        return x_scale.reshape(1)
    return merge("x_scale", x_scale, leading, kept=int(x_scale.ndim > len(leading)))


def _offsets_in_block(w_offset: tuple[int, int]) -> tuple[int, int]:
    if len(w_offset) != 2 or any(offset < 0 or offset % 64 for offset in w_offset):
        raise InvalidArgumentError(
            f"w_offset is {w_offset}; it should be two multiples of 64, from 0 up"
        )
    return w_offset[0] % 128, w_offset[1] % 128


def fp8_block_gemm(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    addend: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    w_offset: tuple[int, int] = (0, 0),
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `alpha * x @ w.T + bias + addend` from block-scaled FP8 operands.

    Sums are FP32 and the result is rounded once. Any sizes and strides work. Scales are float32,
    `float8_e8m0fnu`, or int32 words that each pack four UE8M0 scales along K. M stands for any
    number of leading dimensions, which are the same in each argument.

    Args:
        x: `[M, K]` activations, `float8_e4m3fn`.
        x_scale: `[M, ceil(K / 128)]`.
        w: `[N, K]` weights, `float8_e4m3fn`.
        w_scale: One scale for each 128 x 128 block that `w` touches, or one for each of its rows
            and 128 of K.
        bias: `[N]`.
        alpha: Multiplies the product, and not `bias` or `addend`.
        addend: `[M, N]`. Pass `out` itself to accumulate in place.
        out: `[M, N]`, to write into.
        out_dtype: bfloat16 (the default), float16 or float32.
        w_offset: Where a shard `w` starts in N and K of the whole weight, in multiples of 64.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new `[M, N]` tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    if x.ndim != 2:
        leading = leading_shape("x", x)
        inputs = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias}
        rows = None if out is None else merge_output("out", out, leading, inputs)
        if addend is not None:
            addend = rows if addend is out else merge("addend", addend, leading)
        rows = fp8_block_gemm(
            merge("x", x, leading),
            merge("x_scale", x_scale, leading),
            w,
            w_scale,
            bias=bias,
            alpha=alpha,
            addend=addend,
            out=rows,
            out_dtype=out_dtype,
            w_offset=w_offset,
            kernel=kernel,
            options=options,
        )
        return restore(rows, leading, out)
    if out is None or out_dtype is not None:
        out = _output(x, w, out, out_dtype, torch.bfloat16)
    n_offset, k_offset = w_offset if w_offset == (0, 0) else _offsets_in_block(w_offset)
    run_fp8_block_gemm(
        x, x_scale, w, w_scale, bias, addend, out, alpha, n_offset, k_offset, kernel, options
    )
    return out


def fp8_scaled_gemm(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    *,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `x @ w.T + bias` from FP8 operands with a scale per tensor or per row.

    Sums are FP32 and the result is rounded once. Any sizes and strides work. Scales are float32 or
    `float8_e8m0fnu`. M stands for any number of leading dimensions.

    Args:
        x: `[M, K]` activations, `float8_e4m3fn`.
        x_scale: `[M]` or `[M, 1]` for a scale per token, or a single element.
        w: `[N, K]` weights, `float8_e4m3fn`.
        w_scale: `[N]` or `[N, 1]` for a scale per channel, or a single element.
        bias: `[N]`.
        fast_accumulation: Let a kernel keep the whole sum in FP8 tensor cores, which hold about 14
            bits of it. Batch-invariant mode and `allow_fast_accumulation=False` overrule this.
        out: `[M, N]`, to write into.
        out_dtype: bfloat16 (the default), float16 or float32.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new `[M, N]` tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    if x.ndim != 2:
        leading = leading_shape("x", x)
        inputs = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "bias": bias}
        rows = fp8_scaled_gemm(
            merge("x", x, leading),
            _merge_token_scales(x_scale, leading),
            w,
            w_scale,
            bias=bias,
            fast_accumulation=fast_accumulation,
            out=None if out is None else merge_output("out", out, leading, inputs),
            out_dtype=out_dtype,
            kernel=kernel,
            options=options,
        )
        return restore(rows, leading, out)
    if out is None or out_dtype is not None:
        out = _output(x, w, out, out_dtype, torch.bfloat16)
    _run_fp8_scaled_gemm(
        x, x_scale, w, w_scale, bias, out, bool(fast_accumulation), kernel, options
    )
    return out


def gemm(
    x: Tensor,
    w: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
    options: Options | None = None,
) -> Tensor:
    """Compute `x @ w.T + bias` from 16-bit operands. It is tuned for few tokens.

    Sums are FP32 and the result is rounded once, so a float32 result is the sum itself. Any sizes
    and strides work. M stands for any number of leading dimensions. Autocast casts `x` and `w` as
    for `F.linear`, unless `out` or `out_dtype` is given.

    Args:
        x: `[M, K]` activations, bfloat16 or float16.
        w: `[N, K]` weights, of the same dtype.
        bias: `[N]`.
        out: `[M, N]`, to write into.
        out_dtype: bfloat16, float16 or float32; by default that of `x`.
        kernel: Forces a kernel, by its name or by a label from `explain`.
        options: Settings for this call alone.

    Returns:
        `out`, or a new `[M, N]` tensor.

    Raises:
        InvalidArgumentError: An argument is wrong. Nothing has been written.
    """
    if out is None and out_dtype is None and any_autocast():
        x, w = autocast(x), autocast(w)
    if x.ndim != 2:
        leading = leading_shape("x", x)
        inputs = {"x": x, "w": w, "bias": bias}
        rows = None if out is None else merge_output("out", out, leading, inputs)
        x = merge("x", x, leading)
        rows = gemm(x, w, bias=bias, out=rows, out_dtype=out_dtype, kernel=kernel, options=options)
        return restore(rows, leading, out)
    if out is None or out_dtype is not None:
        # An operand of another dtype is left for the library to refuse.
        default = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
        out = _output(x, w, out, out_dtype, default)
    _run_gemm(x, w, bias, out, kernel, options)
    return out
