"""The grouped products. `compiled_dims` and `disable_ue8m0_cast` have no effect on any of them."""

from torch import Tensor

import narrowgemm as ng
from narrowgemm._errors import REFUSALS, InvalidArgumentError
from narrowgemm._experts import run_fp8_grouped_gemm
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
from narrowgemm.compat.deep_gemm.utils.layout import (
    get_mk_alignment_for_contiguous_layout,
    group_of_rows,
)

_NAMES = (
    "x and x_scale are a, w and w_scale are b, out is d, offsets or indices is grouped_layout, "
    "and counts is masked_m"
)

# Offsets, counts and indices, of which one is given.
_Groups = tuple[Tensor | None, Tensor | None, Tensor | None]


def _multiply_small_blocks(
    x: ng.Operand, w: ng.Operand, d: Tensor, groups: _Groups, expected_m: int
) -> None:
    """`matmul` does not align groups, so their ends become a group for each row."""
    ends, counts, indices = groups
    if ends is not None:
        if ends.shape != (len(w),) or ends.is_floating_point() or ends.device != x.device:
            raise InvalidArgumentError(
                f"offsets is {ends.dtype} {list(ends.shape)} on {ends.device}; it should be int32 "
                f"[{len(w)}] on {x.device}"
            )
        indices = group_of_rows(ends, len(x))
    ng.matmul(x, w, counts=counts, indices=indices, expected_rows=expected_m, out=d)


def _multiply(
    a: Operand,
    b: Operand,
    d: Tensor,
    groups: _Groups,
    recipes: tuple[Recipe, Recipe, Recipe],
    expected_m: int,
    alignment: int = 1,
    zero_gaps: bool = False,
) -> None:
    try:
        (x, x_scale), (w, w_scale) = a, b
    except (TypeError, ValueError):
        raise not_pairs("a and b") from None
    ranks = 2 if groups[1] is None else 3, 3
    if is_fp4(x) or is_fp4(w):
        x = as_fp8(x)
        if pair := mxfp4_operands((x, x_scale), b, recipes, ranks):
            _multiply_small_blocks(*pair, d, groups, expected_m)
            return
        w = as_fp8(w)
    rows, depth = b_scale_block(*recipes)
    if w.numel() == 0:
        raise InvalidArgumentError(f"b has shape {list(w.shape)}; none of G, N and K should be 0")
    if x.numel() == 0:
        x_scale, w_scale, depth = unread_scales(x), unread_scales(w), BLOCK
    elif w.ndim == 3:
        check_b_scale_rows(w, w_scale, rows, depth)
    try:
        if depth == BLOCK:
            run_fp8_grouped_gemm(
                x, x_scale, w, w_scale, *groups, d, alignment, zero_gaps, expected_m, None
            )
        else:
            tokens = in_small_blocks("a", x, x_scale, 1, ranks[0])
            weights = in_small_blocks("b", w, w_scale, rows, 3)
            _multiply_small_blocks(tokens, weights, d, groups, expected_m)
    except REFUSALS as error:
        raise in_peer_terms(error, _NAMES) from None


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """Write each row of A `[M, K]` times its group's `B[g].T`, for B `[G, N, K]`, into `d`.

    `grouped_layout`, formerly `m_indices`, holds each row's group, or -1 for a row of zeros. With
    `use_psum_layout` it holds the row before which each group ends.
    """
    if (grouped_layout is None) == (m_indices is None):
        raise InvalidArgumentError("exactly one of grouped_layout and m_indices should be given")
    layout = m_indices if grouped_layout is None else grouped_layout
    recipes = (recipe, recipe_a, recipe_b)
    if use_psum_layout:
        expected_m = expected_m_for_psum_layout or 0
        alignment = get_mk_alignment_for_contiguous_layout()
        zero_gaps = bool(ensure_zero_padding)
        _multiply(a, b, d, (layout, None, None), recipes, expected_m, alignment, zero_gaps)
    elif expected_m_for_psum_layout is not None:
        raise InvalidArgumentError(
            "expected_m_for_psum_layout is given; it needs use_psum_layout=True"
        )
    else:
        _multiply(a, b, d, (None, None, layout), recipes, 0)


def m_grouped_fp8_gemm_nn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for B `[G, K, N]`, with its scales transposed too."""
    m_grouped_fp8_gemm_nt_contiguous(
        a,
        transposed("b", b, ndim=3),
        d,
        grouped_layout,
        recipe,
        recipe_a,
        recipe_b,
        use_psum_layout=use_psum_layout,
        ensure_zero_padding=ensure_zero_padding,
        m_indices=m_indices,
    )


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Write the first `masked_m[g]` rows of `A[g] @ B[g].T` into `d[g]`, and no others.

    A is `[G, M, K]` and B is `[G, N, K]`. `expected_m` guides the planner, and is not a bound.
    """
    if expected_m <= 0:
        raise InvalidArgumentError(f"expected_m is {expected_m}; it should be 1 or more")
    if a[0].numel() == 0:
        raise InvalidArgumentError(
            f"a has shape {list(a[0].shape)}; none of G, M and K should be 0"
        )
    _multiply(a, b, d, (None, masked_m.flatten(), None), (recipe, recipe_a, recipe_b), expected_m)
