"""The baseline that DeepGEMM's tests time. It runs on torch's kernels, and not on ours."""

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError


def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """Write `c + a @ b.T` into `d`, for FP8 `a` `[M, K]` and `b` `[N, K]` without scales."""
    if a.dtype != torch.float8_e4m3fn or b.dtype != a.dtype:
        raise InvalidArgumentError(
            f"a has dtype {a.dtype} and b {b.dtype}; they should be float8_e4m3fn"
        )
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise InvalidArgumentError(
            f"a has shape {list(a.shape)} and b {list(b.shape)}; they should be [M, K] and [N, K]"
        )
    for name, matrix in (("d", d), ("c", c)):
        if matrix is not None and matrix.shape != (len(a), len(b)):
            raise InvalidArgumentError(
                f"{name} has shape {list(matrix.shape)}; it should be {[len(a), len(b)]}"
            )
    one = a.new_ones((), dtype=torch.float32)
    dtype = d.dtype if c is None else torch.float32
    product = torch._scaled_mm(a.contiguous(), b.contiguous().T, one, one, out_dtype=dtype)
    d.copy_(product if c is None else product.add_(c))
