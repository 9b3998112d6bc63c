"""Wrappers for expert layers that are ours. vLLM's own would need a modular kernel."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor
from vllm.lora import utils
from vllm.lora.layers import fused_moe
from vllm.lora.layers.base import BaseLayerWithLoRA

from narrowgemm.integrations.backend._adapters import JoinedPool, always_takes_pools
from narrowgemm.integrations.vllm._lora._batch import Batch
from narrowgemm.integrations.vllm._lora._linear import largest_rank
from narrowgemm.integrations.vllm._methods import NarrowgemmMoEMethod


class Adapted(fused_moe.FusedMoEWithLoRA):  # type: ignore[misc]
    """What the two forms share. vLLM's methods allocate, shard and copy the factors."""

    _is_stacked = False  # Whether one pair of factors serves gate and up.
    w13_lora_a_stacked: Sequence[Tensor]
    w13_lora_b_stacked: Sequence[Tensor]
    w2_lora_a_stacked: Sequence[Tensor]
    w2_lora_b_stacked: Sequence[Tensor]

    def __init__(self, base_layer: Any) -> None:
        BaseLayerWithLoRA.__init__(self)
        self.base_layer, self.moe_config = base_layer, base_layer.moe_config
        self._shared_experts = base_layer._shared_experts
        self._ep_check()
        parallel, experts = self.moe_config.moe_parallel_config, base_layer.routed_experts
        self.tp_size, self.tp_rank = parallel.tp_size, parallel.tp_rank
        self._method = experts.quant_method
        self.device = self._method.call.down.operand(experts).device
        parts = 2 if self.moe_config.is_act_and_mul else 1
        self._w13_slices = 1 if self._is_stacked else parts
        self.n_slices = self.local_num_experts * (parts + 1)
        self.enable_moe_shared_loras = False
        experts.lora_base_layer_prefix = "base_layer."

    @classmethod
    def can_replace_layer(cls, source_layer: Any, *args: Any, **kwargs: Any) -> bool:
        method = getattr(getattr(source_layer, "routed_experts", None), "quant_method", None)
        is_ours = isinstance(method, NarrowgemmMoEMethod)
        return is_ours and super().can_replace_layer(source_layer, *args, **kwargs)

    def _create_lora_b_weights(self, max_loras: int, lora_config: Any) -> None:
        super()._create_lora_b_weights(max_loras, lora_config)
        call = self._method.call
        gate_up: Literal["interleaved", "apart"] | None = None
        if self._w13_slices == 2 and call.layer.activation.interleaved:
            gate_up = "interleaved"
        elif self._is_stacked and call.gate_up.has_up_scale:
            gate_up = "apart"
        self._pools = first, second = (
            JoinedPool(
                self.w13_lora_a_stacked, self.w13_lora_b_stacked, of_experts=True, gate_up=gate_up
            ),
            JoinedPool(self.w2_lora_a_stacked, self.w2_lora_b_stacked, of_experts=True),
        )
        self.w13_lora_a_stacked, self.w13_lora_b_stacked = first.a_parts, first.b_parts
        self.w2_lora_a_stacked, self.w2_lora_b_stacked = second.a_parts, second.b_parts

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        super().set_lora(index, lora_a, lora_b)
        for pool in self._pools:
            pool.loaded(index, largest_rank(lora_b))

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)
        for pool in self._pools:
            pool.cleared(index)

    def set_mapping(self, punica_wrapper: Any) -> None:
        BaseLayerWithLoRA.set_mapping(self, punica_wrapper)
        batch = Batch(punica_wrapper, self.max_loras)
        first, second = (pool.factors for pool in self._pools)

        def adapters_of(x: Tensor) -> dict[str, Any]:
            if batch.is_idle() and not always_takes_pools():
                return {}
            return {"gate_up_lora": first, "down_lora": second, "adapters": batch.slots(len(x))}

        self._method.adapters_of = adapters_of


# vLLM tells the two apart by these names.
class FusedMoEWithLoRA(Adapted):
    """Gate and up have factors of their own."""


class FusedMoE3DWithLoRA(Adapted, fused_moe.FusedMoE3DWithLoRA):  # type: ignore[misc]
    """They share A."""

    _is_stacked = True


def install() -> None:
    """The first class that can wrap a layer gets it."""
    utils._all_lora_classes = (FusedMoEWithLoRA, FusedMoE3DWithLoRA, *utils._all_lora_classes)
