"""The layouts of scales, and the alignment of groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._operation import widen_e8m0
from narrowgemm.compat.deep_gemm.utils.math import (
    align,
    as_bare_exponents,
    ceil_div,
    pack_ue8m0_to_int,
)

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

_TMA_BYTES = 16
_DEFAULT_ALIGNMENT = 128

_alignment = _DEFAULT_ALIGNMENT


def get_tma_aligned_size(x: int, element_size: int, /) -> int:
    """Round a count of elements up to a multiple of 16 bytes."""
    if element_size <= 0 or _TMA_BYTES % element_size:
        raise InvalidArgumentError(f"element_size is {element_size}; it should divide {_TMA_BYTES}")
    return align(x, _TMA_BYTES // element_size)


def _float_scales(sf: Tensor) -> Tensor:
    sf = widen_e8m0(sf)
    if sf.dtype != torch.float32:
        raise InvalidArgumentError(f"sf has dtype {sf.dtype}; it should be float32")
    if sf.ndim not in (2, 3):
        raise InvalidArgumentError(
            f"sf has shape {list(sf.shape)}; it should be [MN, S] or [G, MN, S]"
        )
    return sf


def _mn_major(sf: Tensor) -> Tensor:
    mn, columns = sf.shape[-2:]
    pitch = get_tma_aligned_size(mn, sf.element_size())
    strides = (pitch * columns, 1, pitch)[-sf.ndim :]
    if sf.stride() == strides:
        return sf
    return sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_mn_major_tma_aligned_tensor(sf: Tensor, /) -> Tensor:
    """Return float32 `[(G,) MN, S]` with stride 1 along MN, which is padded to a multiple of 4.

    The GEMMs take any strides, so there is no need to call this first.
    """
    return _mn_major(_float_scales(sf))


def _starts(ends: Tensor, alignment: int) -> Tensor:
    """Where each group starts, given where each ends."""
    return torch.nn.functional.pad((ends + alignment - 1) // alignment * alignment, (1, -1))


def group_of_rows(ends: Tensor, count: int) -> Tensor:
    """Return the group of each of `count` rows in the psum layout, or -1 for a row of none."""
    ends = ends.long().clamp(0, count).cummax(0).values
    rows = torch.arange(count, device=ends.device)
    groups = torch.searchsorted(ends, rows, right=True)
    starts = torch.nn.functional.pad(_starts(ends, _alignment), (0, 1), value=count)
    return groups.where(rows >= starts[groups], -1)


def _without_gaps(sf: Tensor, ends: Tensor) -> Tensor:
    """Zero the rows between groups, which may hold anything, given each group's end row."""
    if sf.ndim != 2 or ends.ndim != 1 or ends.dtype != torch.int32 or ends.device != sf.device:
        raise InvalidArgumentError(
            f"psum_layout is {ends.dtype} {list(ends.shape)} on {ends.device} and sf is "
            f"{list(sf.shape)}; they should be int32 [G] on {sf.device} and [MN, S]"
        )
    return sf.where(group_of_rows(ends, len(sf)).unsqueeze(1) >= 0, 0.0)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, psum_layout: Tensor | None = None
) -> Tensor:
    """Pack powers of two `[(G,) MN, S]` into MN-major int32 `[(G,) MN, ceil(S / 4)]`.

    Nothing is rounded: any other value is an error. Spare bytes are 0, as are the rows outside the
    groups of `psum_layout`.
    """
    sf = _float_scales(as_bare_exponents(sf))
    if psum_layout is not None:
        sf = _without_gaps(sf, psum_layout)
    return _mn_major(pack_ue8m0_to_int(torch.nn.functional.pad(sf, (0, -sf.shape[-1] % 4))))


def _packed_rows(
    scale_rows: int, groups: int, ks: Sequence[int] | None, gran_k: int, use_psum_layout: bool
) -> int:
    """How many rows of words there are, or may be if the host does not know each group's K."""
    if not ks and use_psum_layout:
        return (scale_rows + 3 * groups) // 4
    if not ks or len(ks) != groups or min(ks) < 0:
        raise InvalidArgumentError(f"ks_cpu is {ks}; it should be the K of all {groups} groups")
    needed = sum(ceil_div(k, gran_k) for k in ks)
    if needed != scale_rows and not use_psum_layout:
        raise InvalidArgumentError(f"sf has {scale_rows} rows; ks_cpu and gran_k need {needed}")
    return sum(ceil_div(k, 4 * gran_k) for k in ks)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks_cpu: Sequence[int] | None,
    gran_k: int,
    k_alignment: int,
    use_psum_layout: bool = False,
) -> Tensor:
    """Pack powers of two `[S, MN]` along S into contiguous int32. Each group of K starts a new row.

    A group has a row of `sf` for each `gran_k` of its K. `grouped_layout` holds each group's K, or
    with `use_psum_layout` its end, and is read on the device. `ks_cpu` only sizes the result, and
    that layout may omit it. Spare bytes and rows are 0.
    """
    sf, sizes = _float_scales(as_bare_exponents(sf)), grouped_layout
    if sf.ndim != 2 or sizes.ndim != 1 or sizes.dtype != torch.int32 or sizes.device != sf.device:
        raise InvalidArgumentError(
            f"grouped_layout is {sizes.dtype} {list(sizes.shape)} on {sizes.device} and sf is "
            f"{list(sf.shape)}; they should be int32 [G] on {sf.device} and [S, MN]"
        )
    if gran_k <= 0 or k_alignment <= 0 or len(sizes) == 0:
        raise InvalidArgumentError(
            f"gran_k is {gran_k}, k_alignment is {k_alignment} and there are {len(sizes)} groups; "
            "each should be 1 or more"
        )
    words = _packed_rows(len(sf), len(sizes), ks_cpu, gran_k, use_psum_layout)
    sizes = sizes.long()
    if use_psum_layout:
        sizes = sizes - _starts(sizes, k_alignment)
    rows = (sizes.clamp_min(0) + gran_k - 1) // gran_k
    padding = -rows % 4
    # Each byte along S comes from a row of `sf`, or from an added row of zeros.
    places = torch.arange(4 * words, device=sf.device)
    groups = torch.searchsorted((rows + padding).cumsum(0), places, right=True)
    groups = groups.clamp_max(len(sizes) - 1)
    source = places - (padding.cumsum(0) - padding)[groups]
    source = source.where(source < rows.cumsum(0)[groups], len(sf)).clamp_max(len(sf))
    spread = torch.nn.functional.pad(sf, (0, 0, 0, 1))[source]
    return pack_ue8m0_to_int(spread.T).T.contiguous()


def get_mk_alignment_for_contiguous_layout() -> int:
    """Return the multiple of rows at which each group of a contiguous layout starts."""
    return _alignment


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def set_mk_alignment_for_contiguous_layout(v: int, /) -> None:
    """Change that multiple, for the whole process."""
    global _alignment
    if not isinstance(v, int) or v <= 0:
        raise InvalidArgumentError(f"the alignment is {v!r}; it should be a positive integer")
    _alignment = v


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """Return the alignment that DeepGEMM advises on Hopper, whatever `expected_m` is."""
    return _DEFAULT_ALIGNMENT
