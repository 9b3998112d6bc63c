"""Merges a call's leading dimensions into one, since the library takes matrices and batches."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError

Shape = tuple[int, ...]


def leading_shape(name: str, x: Tensor) -> Shape:
    """All of the shape of `x` but K."""
    if x.ndim == 0:
        raise InvalidArgumentError(f"{name} has shape []; it should be [..., K]")
    return tuple(x.shape[:-1])


def merge(name: str, tensor: Tensor, leading: Shape, kept: int = 1) -> Tensor:
    """Make one dimension of `leading`, which `kept` others follow. It copies if no view will do."""
    rank = len(leading)
    if tensor.ndim != rank + kept or tuple(tensor.shape[:rank]) != leading:
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}; it should have the input's leading "
            f"dimensions, {list(leading)}, and {kept} more"
        )
    return tensor.reshape(math.prod(leading), *tensor.shape[rank:])


def merge_output(
    name: str, out: Tensor, leading: Shape, others: Mapping[str, object], kept: int = 1
) -> Tensor:
    """`merge` for a tensor that is written, and is then passed to `restore`."""
    merged = merge(name, out, leading, kept)
    if not _merges_in_place(out, len(leading)):
        require_apart(name, out, others)
    return merged


def restore(merged: Tensor, leading: Shape, out: Tensor | None = None) -> Tensor:
    """Give a result its leading dimensions again, in `out` if it came from `merge_output`."""
    if out is None:
        return merged.view((*leading, *merged.shape[1:]))
    if not _merges_in_place(out, len(leading)):
        out.copy_(merged.view(out.shape))
    return out


def _merges_in_place(tensor: Tensor, rank: int) -> bool:
    steps = [(tensor.shape[d], tensor.stride(d)) for d in range(rank) if tensor.shape[d] != 1]
    return tensor.numel() == 0 or all(
        outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)
    )


def _byte_range(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (first + reach + 1) * tensor.itemsize


def require_apart(name: str, out: Tensor, others: Mapping[str, object]) -> None:
    """Refuse overlap in an output that is written by way of a copy, which is all the library sees.

    Tensors that interleave count as overlapping.
    """
    if torch.compiler.is_compiling() or out.numel() == 0:
        return
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and step <= reach:
            raise InvalidArgumentError(
                f"{name} overlaps itself, with shape {list(out.shape)} and strides "
                f"{list(out.stride())}; each element should have its own address"
            )
        reach += (size - 1) * step
    start, stop = _byte_range(out)
    shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
    for other_name, other in others.items():
        if isinstance(other, Tensor) and other.numel() and shares_storage(out, other):
            other_start, other_stop = _byte_range(other)
            if start < other_stop and other_start < stop:
                raise InvalidArgumentError(
                    f"{name} overlaps {other_name} in memory; they should be apart"
                )
