"""The layouts of scales, and the alignment of groups."""

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._operation import widen_e8m0
from narrowgemm.compat.deep_gemm.utils.math import align, as_bare_exponents, pack_ue8m0_to_int

__all__ = [
    "get_k_alignment_for_contiguous_layout",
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


def _without_gaps(sf: Tensor, ends: Tensor) -> Tensor:
    """Zero the rows between groups, which may hold anything, given each group's end row."""
    if sf.ndim != 2 or ends.ndim != 1 or ends.dtype != torch.int32 or ends.device != sf.device:
        raise InvalidArgumentError(
            f"psum_layout is {ends.dtype} {list(ends.shape)} on {ends.device} and sf is "
            f"{list(sf.shape)}; they should be int32 [G] on {sf.device} and [MN, S]"
        )
    starts = torch.nn.functional.pad((ends + _alignment - 1) // _alignment * _alignment, (1, -1))
    rows = torch.arange(sf.shape[0], device=sf.device).unsqueeze(1)
    return sf.where(((starts <= rows) & (rows < ends)).any(1, keepdim=True), 0.0)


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
