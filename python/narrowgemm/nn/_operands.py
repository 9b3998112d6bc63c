"""Cuts and joins quantised matrices of any format, and never changes a value."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import ALL, FORMATS
from narrowgemm._operand import Operand, assemble, describe, tensors_of
from narrowgemm.nn._module import ceil_div

Grid = tuple[int, int]
"""The length of an axis's blocks, and how far into the first one the elements start."""


def regrid(scale: Tensor, dim: int, size: int, old: Grid, new: Grid) -> Tensor:
    """Repeat scales along an axis of `size` elements, onto a grid that nests in theirs."""
    if old == new:
        return scale
    starts = torch.arange(ceil_div(size + new[1], new[0]), device=scale.device) * new[0] - new[1]
    return scale.index_select(dim, (starts + old[1]) // old[0])


def tiled(w: Operand) -> Operand:
    """Return it with its scales as the tuned kernels read them."""
    return w.to_layout("128x4") if w.scale_layout else w


def untiled(w: Operand) -> Operand:
    """Return it with its scales in a plain grid."""
    return w.to_layout("linear") if w.scale_layout else w


def by_rows(w: Operand) -> Operand:
    """Return a matrix with a plain row of scales for each of its own."""
    height, width = FORMATS[w.format].extent
    if height == 1:
        return untiled(w)
    if height == ALL:
        return Operand(w.codes, w.scale.expand(len(w), 1), "fp8-channel")
    scale = regrid(w.scale, 0, len(w), (height, w.offset[0]), (1, 0))
    format = "fp8-group" if width == 128 else "fp8-group32"
    return Operand(w.codes, scale, format, offset=(0, w.offset[1]))


def cut(w: Operand, rows: slice, columns: slice) -> Operand:
    """Return a part of a matrix that shares its memory. It is not for block FP8."""
    row, k = FORMATS[w.format], w.shape[1]
    if row.extent[0] == ALL:
        return assemble(describe(w), w.codes[rows, columns], w.scale)
    w = untiled(w)
    start, stop, _ = columns.indices(k)
    description, grids = describe(w), tensors_of(w)[1:]
    if row.extent[1] != ALL:
        width = whole = w.group_size or row.extent[1]
        if w.group_size:  # A group that is cut becomes several smaller ones.
            width = max(math.gcd(whole, start, stop), row.extent[1])
            description = description._replace(group_size=width)
        if start % width or (stop % width and stop != k):
            raise InvalidArgumentError(
                f"start and stop are {start} and {stop}; they should be multiples of {width}"
            )
        blocks = torch.arange(start, stop, width, device=w.device) // whole
        grids = [bits(x)[rows][:, blocks].view(x.dtype) if x.ndim == 2 else x for x in grids]
    else:
        grids = [w.scale[rows]]
    codes = w.codes[rows, start // row.packing : stop // row.packing]
    return assemble(description, codes, *grids)


def join(parts: Sequence[Operand]) -> Operand | None:
    """Copy matrices under one another, if one format holds all. The first's global scale stays."""
    if len(parts) == 1:
        return parts[0]
    height = FORMATS[parts[0].format].extent[0]
    is_aligned = height > 1 and all(len(x) % height == x.offset[0] == 0 for x in parts[:-1])
    if not is_aligned or len({describe(x) for x in parts}) > 1:
        parts = [by_rows(x) for x in parts]
    if len({(describe(x), x.shape[1], x.scale.dtype, len(tensors_of(x))) for x in parts}) > 1:
        return None
    tensors = (
        torch.cat([bits(x) for x in like]).view(like[0].dtype) if like[0].ndim == 2 else like[0]
        for like in zip(*map(tensors_of, parts), strict=True)
    )
    return assemble(describe(parts[0]), *tensors)


def bits(tensor: Tensor) -> Tensor:
    """Few of torch's functions take float8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
