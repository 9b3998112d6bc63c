"""LoRA's updates of routed experts, for one call."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm._lora import LoraPlan, LoraPool


@dataclass(frozen=True)
class ExpertUpdates:
    """Pools that have a slot for each pair of an adapter and an expert."""

    pools: Mapping[str, LoraPool]
    """Those of "gate_up" and "down"."""
    dtype: torch.dtype
    """That of the pools."""
    slots: Tensor
    """On the pools' device, a slot or -1 for each element of the flattened `top_k_index`."""

    def plan(self, order: Tensor) -> LoraPlan:
        """Plan for rows that stand for these elements of `slots`."""
        return LoraPlan(self.slots[order.to(self.slots.device)], self.pools["down"].slots)

    def add(self, name: str, x: Tensor, plan: LoraPlan, out: Tensor) -> Tensor:
        """Return the sum of a GEMM's result and the updates of its input's rows."""
        x = x.to(self.slots.device, self.dtype)
        return out + self.pools[name].apply(x, plan, x.new_zeros(out.shape)).to(out.device)
