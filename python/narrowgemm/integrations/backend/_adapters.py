"""An engine's LoRA factors, as the pools that our layers take."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from narrowgemm._lora import Factors
from narrowgemm._lora_pool import MAX_EXPERT_PAIRS, padded_rank
from narrowgemm._settings import settings
from narrowgemm.integrations import _environment
from narrowgemm.integrations.backend._layers import first_reason


def lora_refusal(slots: int, experts: int = 1) -> str | None:
    """Why any engine should keep the adapters of a layer, if it should."""
    return first_reason(
        (not _environment.is_forced(), "our LoRA layers are not tuned, and --force is not given"),
        (slots * experts > MAX_EXPERT_PAIRS, f"LoRA has {slots} slots for {experts} experts"),
    )


def always_takes_pools() -> bool:
    """Without pools `moe` may round differently, which in this mode no neighbour may decide."""
    return settings().batch_invariant or torch.are_deterministic_algorithms_enabled()


class JoinedPool:
    """One pair of tensors, in place of an engine's pair for each of a layer's fused parts.

    The engine writes adapters into `a_parts` and `b_parts`, which start as zeros, and clears them
    first. It then calls `loaded`, after which only `factors` is of use for that slot.

    Args:
        a: The engine's `[L, E or 1, R, K]` for each part. Only their shapes count.
        b: Its `[L, E or 1, N, R]`.
        of_experts: Whether `factors` keeps the second dimension.
        gate_up: "interleaved" if the weights' rows are, though gate and up are two parts. "apart"
            if they are one part, but need a slice each.
    """

    def __init__(
        self,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        *,
        of_experts: bool = False,
        gate_up: Literal["interleaved", "apart"] | None = None,
    ) -> None:
        (slots, _, rank, k), widths = a[0].shape, [part.shape[2] for part in b]
        self._rank, self._gate_up = rank, gate_up
        self._parts = 2 if gate_up == "apart" else len(a)
        self._a = a[0].new_zeros(*a[0].shape[:2], self._parts * rank, k)
        self.a_parts = self._a.split([rank] * self._parts, dim=2)[: len(a)]
        if gate_up == "interleaved":  # One slice of twice the rank, in which half of B stays zero.
            whole = b[0].new_zeros(*b[0].shape[:2], sum(widths), 2 * rank)
            self.b_parts = whole[:, :, 0::2, :rank], whole[:, :, 1::2, rank:]
        else:
            whole = b[0].new_zeros(*b[0].shape[:2], sum(widths), rank)
            self.b_parts = whole.split(widths, dim=2)
        self._edges = torch.tensor([0, *itertools.accumulate(widths)], device="cpu")
        self.factors = Factors(
            self._a if of_experts else self._a[:, 0],
            whole if of_experts else whole[:, 0],
            whole.new_ones(slots, dtype=torch.float32),
            None if of_experts else self._edges.to(whole.device, copy=True),
            whole.new_zeros(slots, dtype=torch.int32),
        )

    def loaded(self, slot: int, rank: int) -> None:
        """Pack a slot's slices by its own rank, so that the padding is never read."""
        rank = min(padded_rank(rank), self._rank)
        if self._gate_up == "interleaved":
            rank = 2 * self._rank
        elif self._parts > 1:
            parts = [part[slot, :, :rank] for part in self.a_parts]
            packed = torch.cat(parts * (self._parts // len(parts)), dim=1)
            self._a[slot, :, : self._parts * rank] = packed
        self.factors.ranks[slot].fill_(rank)
        # An engine that sleeps discards all that is neither a weight nor an adapter.
        self.factors.scalings[slot].fill_(1)
        if self.factors.offsets is not None:
            self.factors.offsets.copy_(self._edges, non_blocking=True)

    def cleared(self, slot: int) -> None:
        """Skip a slot's tokens from now on."""
        self.factors.ranks[slot].zero_()
