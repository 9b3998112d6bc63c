"""Lets SGLang's Llama, and the models that inherit its loader, load the scales of FP8 blocks.

Release 1.0 renames `weight_scale_inv` to a parameter that such layers lack, and then serves NaN.
"""

from typing import Any

from torch.nn import Parameter

from narrowgemm.integrations._routing import Function

LOAD = "sglang.srt.models.llama:LlamaForCausalLM.load_weights"


def _alias(scale: Any) -> Parameter:
    """Another object, since `named_parameters` lists each only once."""
    alias: Any = Parameter(scale.data, requires_grad=False)
    alias.weight_loader = lambda _, *args, **kwargs: scale.weight_loader(scale, *args, **kwargs)
    return alias  # type: ignore[no-any-return]


def load_weights(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The scales answer to both names meanwhile, which does no harm where nothing is renamed."""
    layers = [
        layer
        for layer in model.modules()
        if hasattr(getattr(layer, "weight_scale_inv", None), "weight_loader")
        and not hasattr(layer, "weight_scale")
    ]
    for layer in layers:
        layer.weight_scale = _alias(layer.weight_scale_inv)
    try:
        return original(model, *args, **kwargs)
    finally:
        for layer in layers:
            del layer.weight_scale
