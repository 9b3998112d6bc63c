"""The dense products. `compiled_dims` and `disable_ue8m0_cast` have no effect on any of them."""

from torch import Tensor

import narrowgemm as ng
from narrowgemm._errors import REFUSALS
from narrowgemm._gemm import run_fp8_block_gemm
from narrowgemm.compat.deep_gemm._fp4 import as_fp8, is_fp4
from narrowgemm.compat.deep_gemm._operands import (
    BLOCK,
    Operand,
    Recipe,
    b_scale_block,
    check_b_scale_rows,
    in_peer_terms,
    in_small_blocks,
    mxfp4_operands,
    not_pairs,
    transposed,
    unread_scales,
)

_NAMES = "x and x_scale are a, w and w_scale are b, out is d, and addend is c"


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Write `c + A @ B.T` into `d`, for `a = (A [M, K], sfa)` and `b = (B [N, K], sfb)`."""
    try:
        (x, x_scale), (w, w_scale) = a, b
    except (TypeError, ValueError):
        raise not_pairs("a and b") from None
    if is_fp4(x) or is_fp4(w):
        x = as_fp8(x)
        if pair := mxfp4_operands((x, x_scale), b, (recipe, recipe_a, recipe_b), (2, 2)):
            ng.matmul(*pair, addend=c, out=d)
            return
        w = as_fp8(w)
    rows, depth = b_scale_block(recipe, recipe_a, recipe_b)
    if x.numel() == 0 or w.numel() == 0:
        x_scale, w_scale, depth = unread_scales(x), unread_scales(w), BLOCK
    elif w.ndim == 2:
        check_b_scale_rows(w, w_scale, rows, depth)
    try:
        if depth == BLOCK:
            run_fp8_block_gemm(x, x_scale, w, w_scale, None, c, d, 1.0, 0, 0, None)
        else:
            tokens = in_small_blocks("a", x, x_scale, 1, 2)
            ng.matmul(tokens, in_small_blocks("b", w, w_scale, rows, 2), addend=c, out=d)
    except REFUSALS as error:
        raise in_peer_terms(error, _NAMES) from None


def fp8_gemm_nn(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` for B `[K, N]`, with its scales transposed too."""
    fp8_gemm_nt(a, transposed("b", b), d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tn(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` for A `[K, M]` and B `[K, N]`, with their scales transposed too."""
    fp8_gemm_nt(transposed("a", a), transposed("b", b), d, c, recipe, recipe_a, recipe_b)


def fp8_gemm_tt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` for A `[K, M]`, with its scales transposed too."""
    fp8_gemm_nt(transposed("a", a), b, d, c, recipe, recipe_a, recipe_b)
