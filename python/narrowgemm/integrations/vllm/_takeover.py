"""Goes through a model that vLLM has just loaded, and takes the layers that we serve."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from narrowgemm.integrations.backend import Experts, Linear, Summary
from narrowgemm.integrations.vllm import _absent_kernels, _graph_cache, _methods, _reasons
from narrowgemm.integrations.vllm._describe import describe_experts, describe_linear, method_of

# vLLM's kernel left these on the layer. The last two make models quantise the input beforehand.
_OF_THE_OLD_KERNEL = ("scheme", "input_quant_key", "_input_quant_key")


def _take(layer: Any, description: Linear | Experts) -> None:
    replaced = layer.quant_method
    if isinstance(description, Linear):
        layer.quant_method = _methods.NarrowgemmLinearMethod(description)
    elif "ModelOpt" in type(replaced).__name__:
        layer.quant_method = _methods.NarrowgemmModelOptMoEMethod(description, replaced)
    else:
        layer.quant_method = _methods.NarrowgemmMoEMethod(description, replaced)
    for name in _OF_THE_OLD_KERNEL:
        vars(layer).pop(name, None)


def _reason(layer: Any, description: Linear | Experts, config: Any) -> str | None:
    if isinstance(description, Linear):
        return _reasons.of_linear(layer, description, config)
    return _reasons.of_experts(layer, description, config)


def take_layers(engine: str, model: torch.nn.Module, device: torch.device) -> None:
    """Decide on every quantised layer, and say what became of them."""
    config, summary, taken = get_current_vllm_config(), Summary(engine), []
    of_model = _reasons.of_model(model)
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, RoutedExperts)):
            continue
        method, is_linear = method_of(layer), isinstance(layer, LinearBase)
        if any("Unquantized" in each.__name__ for each in type(method).__mro__):
            continue
        if method.__module__ == _methods.__name__:  # A draft model may share a layer.
            continue
        description = describe_linear(layer) if is_linear else describe_experts(layer)
        if description is None:
            kind = "linear" if is_linear else "expert"
            refusal: str | None = f"we do not serve {type(method).__name__}"
        else:
            kind = description.kind(layer)
            refusal = (
                of_model
                or _reason(layer, description, config)
                or _reasons.of_kind(kind)
                or description.refusal(layer, device)
            )
        summary.note(kind, refusal)
        if refusal is not None:
            _absent_kernels.require_kernel(method, refusal)
        elif description is not None:
            _take(layer, description)
            taken.append(f"{name}: {kind}, {description}")
    _graph_cache.note(taken, config.compilation_config)
    summary.publish(is_first_rank=is_global_first_rank())
