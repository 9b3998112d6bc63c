"""A batch of tokens for several adapters, as each of SGLang's back ends describes it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm.compat.sglang import LoRABatchInfo

SCALING = 0.5


class Batch:
    """`tokens` spread evenly over `adapters`: in turn in decode, and a sequence each in prefill."""

    def __init__(
        self, tokens: int, adapters: int, rank: int, prefill: bool, device: torch.device
    ) -> None:
        self.tokens, self.adapters, self.rank, self.prefill = tokens, adapters, rank, prefill
        self.device = device
        order = torch.arange(tokens)
        self._slots = order * adapters // tokens if prefill else order % adapters
        self._counts = self._slots.bincount(minlength=adapters).tolist()
        self._sorted = self._slots.argsort(stable=True).to(device, torch.int32)

    def rows(self) -> Sequence[Tensor]:
        """Return each adapter's tokens."""
        return torch.split(self._sorted.long(), self._counts)

    def by_token(self) -> Tensor:
        """Return each token's adapter, which is the `triton_v2` back end's form."""
        return self._slots.to(self.device, torch.int32)

    def by_adapter(self) -> LoRABatchInfo:
        """The `triton` back end's form."""
        slots, longest = range(self.adapters), max(self._counts) if self.prefill else self.tokens
        return self._info(self._counts, slots, longest, None if self.prefill else self._sorted)

    def by_request(self) -> LoRABatchInfo:
        """The form that the `triton` back end gives its look-up."""
        if self.prefill:
            return self.by_adapter()
        return self._info([1] * self.tokens, self._slots.tolist(), 1, None)

    def by_chunk(self, size: int = 16) -> LoRABatchInfo:
        """The `csgmv` back end's form."""
        chunks = [
            (min(size, count - start), slot)
            for slot, count in enumerate(self._counts)
            for start in range(0, count, size)
        ]
        lengths, slots = zip(*chunks, strict=True)
        return self._info(lengths, slots, size, self._sorted)

    def _info(
        self, lengths: Sequence[int], slots: Sequence[int], longest: int, permutation: Tensor | None
    ) -> LoRABatchInfo:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        return LoRABatchInfo(
            use_cuda_graph=False,
            bs=len(slots),
            num_segments=len(slots),
            seg_indptr=indices([0, *itertools.accumulate(lengths)]),
            weight_indices=indices(slots),
            lora_ranks=indices([self.rank] * self.adapters),
            scalings=torch.full((self.adapters,), SCALING, device=self.device),
            max_len=longest,
            seg_lens=indices(lengths),
            permutation=permutation,
        )
