"""The adapters of one module of routed experts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._lora_pool import ExpertLoraPool
from narrowgemm.integrations.transformers._adapters._layer import balanced, device_of
from narrowgemm.nn import GroupedExperts
from narrowgemm.nn._expert_updates import ExpertUpdates
from narrowgemm.nn._experts import DealtExperts

if TYPE_CHECKING:
    from narrowgemm.checkpoints._peft import Update

Place = tuple[str, int, int]
"""A GEMM, which is "gate_up" or "down"; an expert; and which slice of the GEMM's outputs."""

Sizes = dict[str, tuple[int, int, int, int]]
"""For each GEMM: the number of experts and of slices, a slice's width, and K."""


def is_routed(module: Module | None) -> bool:
    """Whether it is a module of our experts that is told each token's choices."""
    return isinstance(module, GroupedExperts) and not isinstance(module, DealtExperts)


def is_interleaved(module: Any) -> bool:
    """Whether the rows of gate and up alternate."""
    is_concatenated = getattr(module, "is_concatenated", True)
    return getattr(module.activation, "interleaved", False) or not is_concatenated


def expert_sizes(module: Any) -> Sizes:
    """Return the sizes of a module's GEMMs. Gate and up are a slice each, unless interleaved."""
    count, hidden, inner = module.num_experts, module.hidden_size, module.intermediate_size
    rows = module.gate_up.shape[1]
    slices = 1 if is_interleaved(module) else rows // inner
    return {"gate_up": (count, slices, rows // slices, hidden), "down": (count, 1, hidden, inner)}


class ExpertLayer:
    """A pool for each GEMM.

    Like a `Layer`, it keeps the factors on the CPU and no reference to the module.
    """

    def __init__(
        self, name: str, module: Module, slots: int, max_rank: int, dtype: torch.dtype
    ) -> None:
        self.name, self.sizes = name, expert_sizes(module)
        self.factors: dict[int, dict[Place, tuple[Tensor, Tensor, float]]] = {}
        self.hook = -1
        self._slots, self._max_rank = slots, max_rank
        self._allocate(device_of(module), dtype)

    def follow(self, module: Module, dtype: torch.dtype) -> None:
        """Move to the module's device and to `dtype`."""
        if (device_of(module), dtype) != (self.device, self._dtype):
            self._allocate(device_of(module), dtype)

    def load(self, slot: int, updates: Mapping[Place, "Update"]) -> None:
        """Fill an empty slot."""
        self.factors[slot] = {at: balanced(x.a, x.b, x.scaling) for at, x in updates.items()}
        self._fill(slot)

    def unload(self, slot: int) -> None:
        """Empty a slot."""
        self.factors.pop(slot, None)
        for pool in self._pools.values():
            pool.unload(slot)

    def updates(self, slots: Tensor, top_k_index: Tensor) -> ExpertUpdates:
        """Return the updates for tokens that are divided evenly among `slots`, in order."""
        each = top_k_index.numel() // top_k_index.shape[-1] // slots.shape[0]
        return ExpertUpdates(
            self._pools, slots.to(self.device, torch.int64).repeat_interleave(each)
        )

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):  # Or they could not be loaded into outside it.
            self._pools = {
                gemm: ExpertLoraPool(
                    self._slots, count, k, [n] * slices, self._max_rank, dtype=dtype, device=device
                )
                for gemm, (count, slices, n, k) in self.sizes.items()
            }
        self.device, self._dtype = device, dtype
        for slot in self.factors:
            self._fill(slot)

    def _fill(self, slot: int) -> None:
        factors = self.factors[slot]
        for gemm, (count, slices, _, _) in self.sizes.items():
            parts = ([factors.get((gemm, e, i)) for e in range(count)] for i in range(slices))
            a, b, scalings = zip(*map(_stacked, parts), strict=True)
            self._pools[gemm].load(slot, a, b, scalings)


def _stacked(
    experts: Sequence[tuple[Tensor, Tensor, float] | None],
) -> tuple[Tensor | None, Tensor | None, float]:
    """Give the experts one rank and one scaling, and zeros to those that have no factors."""
    given = {expert: each for expert, each in enumerate(experts) if each is not None}
    if not given:
        return None, None, 0.0
    downs, ups, scalings = zip(*given.values(), strict=True)
    rank, largest = max(map(len, downs)), max(map(abs, scalings)) or 1.0
    a = torch.zeros(len(experts), rank, downs[0].shape[1], device="cpu")
    b = a.new_zeros(len(experts), len(ups[0]), rank)
    for expert, (down, up, scaling) in given.items():
        a[expert, : len(down)], b[expert, :, : len(down)] = down, up * (scaling / largest)
    return a, b, largest
