"""Matrix products."""

import torch
from torch import Tensor

from narrowgemm._operation import operation

_OUTPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

run_fp8_block_gemm = operation("fp8_block_gemm")


def _new_output(x: Tensor, w: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in _OUTPUT_DTYPES:
        raise RuntimeError(f"out_dtype is {dtype}; it should be bfloat16, float16 or float32")
    # An operand of the wrong rank is left for the library to refuse.
    return x.new_empty((x.shape[0], w.shape[0]) if x.ndim and w.ndim else (), dtype=dtype)


def _offsets_in_block(w_offset: tuple[int, int]) -> tuple[int, int]:
    if len(w_offset) != 2 or any(offset < 0 or offset % 64 for offset in w_offset):
        raise RuntimeError(f"w_offset is {w_offset}; it should be two multiples of 64, from 0 up")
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
) -> Tensor:
    """Compute `alpha * x @ w.T + bias + addend` from block-scaled FP8 operands.

    Sums are FP32 and the result is rounded once. Any sizes and strides work. Scales are float32,
    or int32 words that each pack four UE8M0 scales along K.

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

    Returns:
        `out`, or a new `[M, N]` tensor.

    Raises:
        RuntimeError: An argument is wrong. Nothing has been written.
    """
    if out is None:
        out = _new_output(x, w, out_dtype or torch.bfloat16)
    elif out_dtype is not None and out_dtype != out.dtype:
        raise RuntimeError(f"out has dtype {out.dtype}; it should match out_dtype, {out_dtype}")
    n_offset, k_offset = w_offset if w_offset == (0, 0) else _offsets_in_block(w_offset)
    run_fp8_block_gemm(x, x_scale, w, w_scale, bias, addend, out, alpha, n_offset, k_offset, kernel)
    return out
