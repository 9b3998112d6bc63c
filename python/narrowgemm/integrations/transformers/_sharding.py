"""Cuts our layers as transformers' plan has cut the wide weights that they stand for."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from narrowgemm._errors import UnsupportedError
from narrowgemm.nn import _wide
from narrowgemm.nn._experts import Expert
from narrowgemm.nn._layers import joined, part_of

Runs = list[tuple[int, int]]


def runs_of(weight: Tensor, dim: int) -> Runs:
    """Return the ranges along a dimension of a weight that this rank holds."""
    size, dim = weight.shape[dim], dim % weight.ndim
    if not isinstance(weight, DTensor):
        return [(0, size)]

    def along(placement: Any) -> Any:
        if getattr(placement, "dim", None) not in (dim, dim - weight.ndim):
            return Replicate()
        factor = getattr(placement, "split_factor", None)
        return Shard(0) if factor is None else type(placement)(0, split_factor=factor)

    placements = list(map(along, weight.placements))
    held = distribute_tensor(torch.arange(size), weight.device_mesh, placements, src_data_rank=None)
    steps = itertools.groupby(enumerate(held.to_local().tolist()), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1] + 1) for run in (list(pairs) for _, pairs in steps)]


def _cut(name: str, layers: list[Any], rows: Runs, columns: Runs) -> list[Any]:
    """`layers` lie under one another."""
    if len(columns) != 1 or not rows:
        raise UnsupportedError(f"the plan gives a rank a part of {name} that is not one block")
    parts, top = [], 0
    for layer in layers:
        n, k = layer.out_features, layer.in_features
        for start, stop in ((max(a - top, 0), min(b - top, n)) for a, b in rows):
            if start < stop:
                part = layer if stop - start == n else part_of(layer, 0, start, stop)
                parts.append(part if columns == [(0, k)] else part_of(part, 1, *columns[0]))
        top += n
    return parts


def local_linear(name: str, wide: Any, layer: Any) -> Any:
    """Return this rank's part of a layer."""
    weight = wide.weight
    if not isinstance(weight, DTensor):
        return layer
    if _wide.is_conv1d(wide):
        raise UnsupportedError(f"the plan shards {name}, which is a Conv1D")
    parts = _cut(name, [layer], runs_of(weight, 0), runs_of(weight, 1))
    if (part := joined(parts)) is None:
        raise UnsupportedError(f"the plan gives a rank parts of {name} that no one layer holds")
    # The plan's wrappers take these to be the whole layer's, and add a bias after their sum.
    part.out_features, part.in_features = weight.shape
    if layer.bias is not None:
        own = torch.cat([layer.bias[start:stop] for start, stop in runs_of(wide.bias, 0)])
        part.bias = torch.nn.Parameter(like(wide.bias, own), requires_grad=False)
    return part


class LocalExperts:
    """This rank's experts, and its part of each."""

    def __init__(self, name: str, wide: Any) -> None:
        self._name, stacks = name, [getattr(wide, x) for x in _wide.stack_names(wide)]
        dims = (2, 1) if _wide.is_transposed(wide) else (1, 2)
        self.ids = [expert for run in runs_of(stacks[1], 0) for expert in range(*run)]
        self._cuts = [[runs_of(stack, dim) for dim in dims] for stack in stacks]

    def cut(self, expert: Expert) -> Expert:
        """Return the part of an expert."""
        first, last = self._cuts
        (down,) = _cut(self._name, [expert[1]], *last)
        return _cut(self._name, list(expert[0]), *first), down


def like(placeholder: Tensor, local: Tensor) -> Tensor:
    """Return a rank's values as a part of a tensor that is placed like another."""
    if not isinstance(placeholder, DTensor):
        return local
    mesh, shape, stride = placeholder.device_mesh, placeholder.shape, placeholder.stride()
    return DTensor.from_local(local, mesh, placeholder.placements, shape=shape, stride=stride)


def mark_sharded(module: Any, weight: Tensor, device: torch.device) -> None:
    """transformers 5.17 sums the ranks' results only for experts with a sharded parameter."""
    if isinstance(weight, DTensor):
        mesh, one = weight.device_mesh, torch.zeros(1, dtype=weight.dtype, device=device)
        mark = DTensor.from_local(one, mesh, [Shard(0)] * mesh.ndim)
        module.register_parameter("rank_mark", torch.nn.Parameter(mark, requires_grad=False))
