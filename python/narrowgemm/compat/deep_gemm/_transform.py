"""Checks scales against a recipe, and gives them the layout that DeepGEMM uses on Hopper."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._operation import widen_e8m0
from narrowgemm.compat.deep_gemm._operands import SCALE_BLOCKS
from narrowgemm.compat.deep_gemm.utils.layout import _mn_major
from narrowgemm.compat.deep_gemm.utils.math import ceil_div


def _scale_block(recipe: Sequence[int], is_sfa: bool | None) -> tuple[int, int]:
    if len(recipe) != (2 if is_sfa is None else 3):
        raise InvalidArgumentError(
            f"recipe is {recipe} and is_sfa is {is_sfa}; a recipe of three entries needs is_sfa, "
            "and a (rows, K) pair excludes it"
        )
    rows = recipe[0] if is_sfa is None or is_sfa else recipe[1]
    if (rows, recipe[-1]) not in SCALE_BLOCKS:
        raise InvalidArgumentError(
            f"recipe is {recipe}; a scale should cover 128 or 32 of K, in one row or in as many"
        )
    return rows, recipe[-1]


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Return per-row scales MN-major, and block scales as they are. No value is ever rounded.

    `sf` is float32, packed int32, or `float8_e8m0fnu`, which becomes float32. `disable_ue8m0_cast`
    and `psum_layout` concern only the packing that DeepGEMM does on Blackwell, and have no effect.
    """
    rows, depth = _scale_block(recipe, is_sfa)
    sf = widen_e8m0(sf)
    if sf.dtype not in (torch.float32, torch.int32):
        raise InvalidArgumentError(
            f"sf has dtype {sf.dtype}; it should be float32, or packed int32"
        )
    packed = sf.dtype == torch.int32
    groups = [] if num_groups is None else [num_groups]
    shape = [*groups, ceil_div(mn, rows), ceil_div(k, 4 * depth if packed else depth)]
    if list(sf.shape) != shape:
        raise InvalidArgumentError(
            f"sf has shape {list(sf.shape)}; mn = {mn} and k = {k} under recipe {recipe} "
            f"need {shape}"
        )
    return _mn_major(sf) if rows == 1 else sf
