"""LoRA's operators, and how they are told of a batch and of a pool."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._operation import operation
from narrowgemm._options import Options, followed

# The library's limit, which is checked here too, before any sorting.
_MAX_TOKENS = 2**26

run_shrink = operation("lora_shrink")
run_expand = operation("lora_expand")
run_lookup = operation("lora_lookup")


class Factors(NamedTuple):
    """A pool's tensors, as in `ng_lora`. Those of experts have no offsets."""

    a: Tensor
    b: Tensor
    scalings: Tensor
    offsets: Tensor | None
    ranks: Tensor


class Segments(NamedTuple):
    """The members of `ng_lora_batch` that the pools of all layers share."""

    starts: Tensor
    lengths: Tensor | None
    slots: Tensor
    permutation: Tensor | None
    segments: int

    def with_ranks(self, ranks: Tensor) -> tuple[Any, ...]:
        """All of its members, in order."""
        return self.starts, self.lengths, self.slots, ranks, self.permutation, self.segments


def check_adapters(adapters: Tensor) -> None:
    """Refuse what cannot be each token's slot."""
    if not isinstance(adapters, Tensor):
        raise InvalidArgumentError(
            f"adapters is a {type(adapters).__name__}; it should be a tensor of each token's slot"
        )
    if adapters.dtype not in (torch.int32, torch.int64):
        raise InvalidArgumentError(
            f"adapters has shape {list(adapters.shape)} and dtype {adapters.dtype}; "
            "it should be of int32 or int64"
        )
    if adapters.numel() > _MAX_TOKENS:
        raise InvalidArgumentError(
            f"adapters has {adapters.numel()} entries; it should have at most 2^26"
        )


class LoraPlan:
    """A batch's tokens, sorted by adapter. One plan serves the pools of all layers.

    It is built on the device without synchronising, so a CUDA graph that holds its construction
    follows the values of `adapters` at each replay.

    Args:
        adapters: Each token's slot, int32 or int64, in the shape of the input without K. Any other
            number, such as -1, is none.
        slots: The number of slots in each pool.
    """

    def __init__(self, adapters: Tensor, slots: int) -> None:
        check_adapters(adapters)
        if slots < 1:
            raise InvalidArgumentError(f"slots is {slots}; it should be 1 or more")
        self._adapters = adapters
        # Tokens without an adapter sort before the first segment or after the last.
        ordered, permutation = adapters.flatten().contiguous().sort(stable=True)
        each = torch.arange(slots + 1, dtype=adapters.dtype, device=adapters.device)
        self._segments = Segments(torch.searchsorted(ordered, each), None, each, permutation, slots)


def plan_for(adapters: Tensor | LoraPlan, slots: int) -> LoraPlan:
    """Return the plan that an argument is or stands for, for pools of this many slots."""
    plan = adapters if isinstance(adapters, LoraPlan) else LoraPlan(adapters, slots)
    if plan._segments.segments != slots:
        raise InvalidArgumentError(
            f"adapters is a plan for {plan._segments.segments} slots; it should be for {slots}"
        )
    return plan


def add_updates(
    x: Tensor, pool: Factors, segments: Segments, out: Tensor, options: Options | None
) -> Tensor:
    """Add the update of each row of `x` to `out`, and return that."""
    slices, batch = pool.a.shape[1] // pool.b.shape[2], segments.with_ranks(pool.ranks)
    shrunk = x.new_empty((x.shape[0], pool.a.shape[1]))
    run_shrink(x, pool.a, shrunk, slices, *batch, None, followed(options))
    run_expand(shrunk, pool.b, out, pool.scalings, pool.offsets, slices, *batch, None, options)
    return out
