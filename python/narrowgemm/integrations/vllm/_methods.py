"""The quantisation methods of the layers that we take.

Each replaces a method that has already made the layer's parameters. vLLM calls
`process_weights_after_loading` after every load, with the parameters as the checkpoint has them.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import replace_parameter

from narrowgemm.integrations.backend import Experts, Linear


def _refuse_to_create(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("narrowgemm's methods take layers that already have their weights")


class NarrowgemmLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Runs `narrowgemm.linear`."""

    create_weights = _refuse_to_create

    def __init__(self, description: Linear) -> None:
        self._description = description

    def process_weights_after_loading(self, layer: Any) -> None:
        self.call = self._description.prepare(layer, replace_parameter)
        codes = self._description.weights.codes
        # Models look here for the device and the dtype, in the formats for which vLLM has it.
        if codes != "weight" and self.call.weights.format != "int4":
            layer.weight = getattr(layer, codes)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.call(layer, x, bias)  # type: ignore[no-any-return]


class NarrowgemmMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Runs `narrowgemm.moe`. With no modular kernel here, the runner runs the shared experts."""

    create_weights = _refuse_to_create

    def __init__(self, description: Experts, replaced: Any) -> None:
        super().__init__(replaced.moe)
        self._description = description
        # With LoRA on, it gives the keywords of `moe` for these tokens.
        self.adapters_of: Callable[[Tensor], dict[str, Any]] = lambda x: {}
        # For the weight loaders.
        self.use_global_sf = getattr(replaced, "use_global_sf", False)
        self.weight_dtype = getattr(replaced, "weight_dtype", "")
        self.weight_scale_refine = getattr(replaced, "weight_scale_refine", None)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.call = self._description.prepare(layer, replace_parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        routing = topk_ids, topk_weights
        return self.call(layer, x, *routing, expert_map=layer.expert_map, **self.adapters_of(x))


class NarrowgemmModelOptMoEMethod(NarrowgemmMoEMethod):
    """The experts' weight loader knows ModelOpt's tensors by that word in the class's name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return self._description.gate_up.global_scale is not None
