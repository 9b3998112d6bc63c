"""The dense products. `compiled_dims` and `disable_ue8m0_cast` have no effect on any of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._gemm import run_fp8_block_gemm

Operand = Sequence[Tensor]  # Codes and their scales.
Recipe = Sequence[int] | None

_NAMES = "x and x_scale are a, w and w_scale are b, out is d, and addend is c"
_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def _rows_per_b_scale(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> int:
    if recipe is not None and recipe_a is None and recipe_b is None:
        if tuple(recipe) not in ((1, 128, 128), (1, 1, 128)):
            raise RuntimeError(f"recipe is {recipe}; it should be (1, 128, 128) or (1, 1, 128)")
        return recipe[1]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise RuntimeError("recipe_a and recipe_b should come together, and without recipe")
    if tuple(recipe_a) != (1, 128):
        raise RuntimeError(f"recipe_a is {recipe_a}; it should be (1, 128)")
    if tuple(recipe_b) not in ((128, 128), (1, 128)):
        raise RuntimeError(f"recipe_b is {recipe_b}; it should be (128, 128) or (1, 128)")
    return recipe_b[0]


def _unread_scales(codes: Tensor) -> Tensor:
    """Scales of the right shape for a product without terms, whose own are not to be looked at."""
    shape = codes.shape[:1] + tuple((k + 127) // 128 for k in codes.shape[1:2])
    return codes.new_empty((), dtype=torch.float32).expand(shape)


def _transposed(name: str, operand: Operand) -> Operand:
    codes, scale = operand
    if codes.ndim != 2:
        raise RuntimeError(f"{name} has shape {list(codes.shape)}; it should have 2 dimensions")
    return codes.mT, scale.mT if scale.ndim == 2 else scale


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
    x, x_scale = a
    w, w_scale = b
    rows = 0
    if recipe is not None or recipe_a is not None or recipe_b is not None:
        rows = _rows_per_b_scale(recipe, recipe_a, recipe_b)

    if x.numel() == 0 or w.numel() == 0:
        x_scale, w_scale = _unread_scales(x), _unread_scales(w)
    elif w.ndim == 2 == w_scale.ndim and (rows or w_scale.dtype != torch.int32):
        # The library tells the two kinds of weight scales by shape; here the recipe has a say.
        rows = rows or 128
        n = w.shape[0]
        if w_scale.shape[0] != (n + rows - 1) // rows:
            raise RuntimeError(
                f"sfb, the scales of b, has {w_scale.shape[0]} entries along N; N = {n} needs "
                f"{(n + rows - 1) // rows} under recipe (1, {rows}, 128)"
            )
    try:
        run_fp8_block_gemm(x, x_scale, w, w_scale, None, c, d, 1.0, 0, 0, None)
    except RuntimeError as error:
        fp4 = x.dtype in _FP4_DTYPES or w.dtype in _FP4_DTYPES
        note = "FP4 operands are not supported; " if fp4 else ""
        raise RuntimeError(f"{error} ({note}{_NAMES})") from None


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
    fp8_gemm_nt(a, _transposed("b", b), d, c, recipe, recipe_a, recipe_b)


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
    fp8_gemm_nt(_transposed("a", a), _transposed("b", b), d, c, recipe, recipe_a, recipe_b)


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
    fp8_gemm_nt(_transposed("a", a), b, d, c, recipe, recipe_a, recipe_b)
