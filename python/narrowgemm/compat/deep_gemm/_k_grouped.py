"""The product whose groups lie along K, as in the gradient of experts' weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm.compat.deep_gemm._dense import fp8_gemm_nt
from narrowgemm.compat.deep_gemm._operands import BLOCK, Operand, not_pairs

_RECIPE = (1, 1, BLOCK)


def _split(name: str, operand: Operand, rows: int, ks: Sequence[int]) -> list[Operand]:
    """Each group's codes and scales."""
    try:
        codes, scale = operand
    except (TypeError, ValueError):
        raise not_pairs(name) from None
    count, shape = rows * sum(ks), (rows, sum(ks) // BLOCK)
    if codes.numel() != count or not codes.is_contiguous():
        raise InvalidArgumentError(
            f"{name} has shape {list(codes.shape)} and strides {list(codes.stride())}; it should "
            f"be {count} contiguous elements"
        )
    if (scale.dtype, scale.shape, scale.device) != (torch.float32, shape, codes.device):
        raise InvalidArgumentError(
            f"the scales of {name} are {scale.dtype} {list(scale.shape)} on {scale.device}; they "
            f"should be float32 {list(shape)} on {codes.device}"
        )
    parts = codes.view(-1).split([rows * k for k in ks])
    scales = scale.split([k // BLOCK for k in ks], 1)
    return [(part.view(rows, k), own) for part, own, k in zip(parts, scales, ks, strict=True)]


def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = _RECIPE,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """Write `c[g] + A[g] @ B[g].T` into `d[g]`, with a launch for each group.

    The codes hold each group's `[M, K]` or `[N, K]` in turn, and their scales are
    `[M or N, sum(K) / 128]`. The sizes come from `ks_cpu`, of which `grouped_layout` is a copy.
    """
    if tuple(recipe) != _RECIPE or use_psum_layout:
        raise InvalidArgumentError(
            f"recipe is {recipe} and use_psum_layout is {use_psum_layout}; they should be "
            f"{_RECIPE} and False"
        )
    if not ks_cpu or any(k < 0 or k % BLOCK for k in ks_cpu):
        raise InvalidArgumentError(f"ks_cpu is {ks_cpu}; it should hold multiples of {BLOCK}")
    if d.ndim != 3 or not len(d) == len(ks_cpu) == grouped_layout.numel():
        raise InvalidArgumentError(
            f"d has shape {list(d.shape)} and grouped_layout {list(grouped_layout.shape)}; they "
            f"should be [G, M, N] and [G], for the G = {len(ks_cpu)} of ks_cpu"
        )
    if c is not None and c.shape != d.shape:
        raise InvalidArgumentError(f"c has shape {list(c.shape)}; it should be {list(d.shape)}")
    tokens, weights = _split("a", a, d.shape[1], ks_cpu), _split("b", b, d.shape[2], ks_cpu)
    for group, (x, w) in enumerate(zip(tokens, weights, strict=True)):
        fp8_gemm_nt(x, w, d[group], None if c is None else c[group], _RECIPE)
