"""DeepGEMM's 16-bit products, which SGLang calls as soon as `deep_gemm` imports."""

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._gemm import gemm
from narrowgemm._settings import BATCH_INVARIANT, get_option

_FEW_TOKENS = 16  # Our 16-bit kernels are made for these. Beyond them cuBLAS is at home.


def _is_skinny_or_invariant(a: Tensor) -> bool:
    return a.shape[0] <= _FEW_TOKENS or bool(get_option(BATCH_INVARIANT))


def suits(
    a: Tensor, b: Tensor, d: Tensor, c: object = None, *rest: object, **options: object
) -> bool:
    """Whether we should take a `bf16_gemm_nt` from the real DeepGEMM."""
    return c is None and a.stride(-1) == b.stride(-1) == 1 and _is_skinny_or_invariant(a)


def bf16_gemm_nt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    """Write `c + a @ b.T` into `d`, with FP32 sums and one rounding."""
    if a.ndim != 2 or b.ndim != 2 or d.shape != (a.shape[0], b.shape[0]):
        raise InvalidArgumentError(
            f"a, b and d have shapes {list(a.shape)}, {list(b.shape)} and {list(d.shape)}; they "
            "should be [M, K], [N, K] and [M, N]"
        )
    if c is not None and c.shape != d.shape:
        raise InvalidArgumentError(
            f"c has shape {list(c.shape)}; it should be {list(d.shape)}, as d"
        )
    sums = d if c is None else torch.empty(d.shape, dtype=torch.float32, device=d.device)
    if not a.is_cuda or _is_skinny_or_invariant(a):
        gemm(a, b, out=sums)
    else:  # For a 16-bit output, torch lets cuBLAS round the parts of a split K to 16 bits.
        sums.copy_(torch.mm(a, b.mT, out_dtype=torch.float32))
    if c is not None:
        d.copy_(sums.add_(c))


def bf16_gemm_nn(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    """`bf16_gemm_nt` for `b` [K, N]."""
    bf16_gemm_nt(a, b.t(), d, c)
