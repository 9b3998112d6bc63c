"""LoRA's updates of routed experts, for one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowgemm._lora import Factors, LoraPlan, add_updates
from narrowgemm._lora_pool import ExpertLoraPool


@dataclass(frozen=True)
class ExpertUpdates:
    """The pools of both GEMMs, neither with a shared factor, and the slots that tokens chose."""

    pools: Mapping[str, ExpertLoraPool]
    """Those of "gate_up" and "down"."""
    slots: Tensor
    """On the pools' device, a slot or -1 for each token."""

    def suit(self, x: Tensor) -> bool:
        """Whether `moe` can apply them to these tokens."""
        held = self.pools["down"]._factors.a
        return x.dtype == held.dtype and x.device == held.device

    def for_moe(self, x: Tensor) -> dict[str, Any]:
        """Its keywords."""
        pools = {f"{name}_lora": pool for name, pool in self.pools.items()}
        return {**pools, "adapters": self.slots.view(x.shape[:-1])}

    def plan(self, top_k_index: Tensor, order: Tensor) -> LoraPlan:
        """For `add`, on rows that stand for these elements of the flattened `top_k_index`."""
        count, experts = self.pools["down"]._factors.a.shape[:2]
        slots, ids = self.slots[:, None], top_k_index.to(self.slots.device).flatten(0, -2)
        is_held = (slots >= 0) & (slots < count) & (ids >= 0) & (ids < experts)
        pairs = torch.where(is_held, slots * experts + ids, -1).flatten()
        return LoraPlan(pairs[order.to(pairs.device)], count * experts)

    def add(self, name: str, x: Tensor, plan: LoraPlan, out: Tensor) -> Tensor:
        """Return the sum of a GEMM's result and the updates of its input's rows."""
        a, b, scalings, _, ranks = self.pools[name]._factors
        scalings, ranks = (each.repeat_interleave(a.shape[1], dim=0) for each in (scalings, ranks))
        by_pair, x = Factors(a.flatten(0, 1), b.flatten(0, 1), scalings, None, ranks), x.to(a)
        updates = add_updates(x, by_pair, plan._segments, x.new_zeros(out.shape), None)
        return out + updates.to(out.device)
