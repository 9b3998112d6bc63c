"""The adapters of one module of routed experts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._lora import LoraPool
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


def expert_sizes(module: Any) -> Sizes:
    """Return the sizes of a module's GEMMs. A gate and an up projection are a slice each."""
    count, hidden, inner = module.num_experts, module.hidden_size, module.intermediate_size
    slices = module.gate_up.shape[1] // inner
    return {"gate_up": (count, slices, inner, hidden), "down": (count, 1, hidden, inner)}


class ExpertLayer:
    """A pool for each GEMM, in which a slot of ours is a run of one for each expert.

    Like a `Layer`, it keeps the factors on the CPU and no reference to the module.
    """

    def __init__(
        self, name: str, module: Module, slots: int, max_rank: int, dtype: torch.dtype
    ) -> None:
        self.name, self.sizes = name, expert_sizes(module)
        self.factors: dict[int, dict[Place, tuple[Tensor, Tensor, float]]] = {}
        self.hook = -1
        self._slots, self._experts, self._max_rank = slots, self.sizes["down"][0], max_rank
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
        for gemm, expert, _ in self.factors.pop(slot, ()):
            self._pools[gemm].unload(slot * self._experts + expert)

    def updates(self, slots: Tensor, top_k_index: Tensor) -> ExpertUpdates:
        """Return the updates for tokens that are divided evenly among `slots`, in order."""
        slots = slots.to(self.device, torch.int64)[:, None]
        experts = top_k_index.to(self.device).reshape(slots.shape[0], -1)
        is_held = (slots >= 0) & (slots < self._slots) & (experts >= 0) & (experts < self._experts)
        pairs = torch.where(is_held, slots * self._experts + experts, -1)
        return ExpertUpdates(self._pools, self._dtype, pairs.flatten())

    def _allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):  # Or they could not be loaded into outside it.
            self._pools = {
                gemm: LoraPool(
                    self._slots * count, k, [n] * slices, self._max_rank, dtype=dtype, device=device
                )
                for gemm, (count, slices, n, k) in self.sizes.items()
            }
        self.device, self._dtype = device, dtype
        for slot in self.factors:
            self._fill(slot)

    def _fill(self, slot: int) -> None:
        factors = self.factors[slot]
        for gemm, expert in {place[:2] for place in factors}:
            places = ((gemm, expert, i) for i in range(self.sizes[gemm][1]))
            a, b, scalings = zip(*(factors.get(x, (None, None, 0.0)) for x in places), strict=True)
            self._pools[gemm].load(slot * self._experts + expert, a, b, scalings)
