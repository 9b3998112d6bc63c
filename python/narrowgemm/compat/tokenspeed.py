"""tokenspeed's block-scaled FP8 product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._autograd import forbid_derivatives
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._gemm import fp8_block_gemm
from narrowgemm.compat.deep_gemm import get_pdl, set_pdl

__all__ = ["deep_gemm_mm_fp8_blockscale"]


def deep_gemm_mm_fp8_blockscale(
    A: Tensor,
    B: Tensor,
    A_scales: Tensor | None,
    B_scales: Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: Tensor | float | None = None,
    block_size: Sequence[int] | None = None,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Return `alpha * A @ B.T` as `[M, N]`, rounded once to `out_dtype`, in `out` if that is given.

    As in tokenspeed, `enable_pdl` becomes the process-wide `deep_gemm.get_pdl()`. Compiled code
    leaves it alone.
    """
    if A_scales is None:
        raise InvalidArgumentError(
            "A_scales is None; it should hold a scale per row of A and 128 of K"
        )
    if block_size is not None and tuple(block_size) != (128, 128):
        raise UnsupportedError(f"block_size is {block_size}; it should be [128, 128]")
    # Reading a CUDA tensor would synchronise, and a graph would freeze its value.
    if isinstance(alpha, Tensor) and (alpha.device.type != "cpu" or alpha.numel() != 1):
        raise InvalidArgumentError(
            f"alpha is a tensor of shape {list(alpha.shape)} on {alpha.device}; it should be "
            "a number, or one element on the CPU"
        )
    if not torch.compiler.is_compiling() and bool(enable_pdl) != get_pdl():
        set_pdl(enable_pdl)
    out = fp8_block_gemm(
        A,
        A_scales,
        B,
        B_scales,
        alpha=1.0 if alpha is None else float(alpha.item() if isinstance(alpha, Tensor) else alpha),
        out=out,
        out_dtype=out_dtype,
    )
    if isinstance(alpha, Tensor):
        forbid_derivatives(out, [alpha])
    return out
