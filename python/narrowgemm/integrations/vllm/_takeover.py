"""Goes through a model that vLLM has just loaded, and takes the layers that we serve."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from narrowgemm.integrations import _environment, _report
from narrowgemm.integrations.backend import Experts, Linear, Summary, first_fault, stand_aside
from narrowgemm.integrations.backend._summary import counted, say
from narrowgemm.integrations.vllm import _absent_kernels, _graph_cache, _lora, _methods, _reasons
from narrowgemm.integrations.vllm._describe import describe_experts, describe_linear, method_of

# vLLM's kernel left these on the layer. The last two make models quantise the input beforehand.
_OF_THE_OLD_KERNEL = ("scheme", "input_quant_key", "_input_quant_key")
_FUSION_HOOKS = {
    "vllm.compilation.backends:VllmBackend": ("configure_post_pass",),
    "vllm.compilation.passes.inductor_pass:InductorPass": ("hash_source", "uuid"),
    "vllm.compilation.passes.pass_manager:PostGradPassManager": ("add",),
}
_MOE = "vllm.model_executor.layers.fused_moe"
_ROUTING_HOOKS = {
    f"{_MOE}.runner.moe_runner:MoERunner.__init__": ("gate", "router", "routed_experts"),
    f"{_MOE}.router.base_router:BaseRouter._compute_routing": (
        "hidden_states",
        "router_logits",
        "indices_type",
        "input_ids",
    ),
}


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


class _Verdict(NamedTuple):
    name: str
    layer: Any
    kind: str
    outcome: Linear | Experts | str
    """The description of a layer that we take, or the reason why not."""


def _is_quantised(layer: Any) -> bool:
    """By one of vLLM's methods. A draft model may share a layer that is ours already."""
    classes = type(method_of(layer)).__mro__
    return not any(
        "Unquantized" in each.__name__ or "Narrowgemm" in each.__name__ for each in classes
    )


def _judge(model: torch.nn.Module, device: torch.device, config: Any) -> Iterator[_Verdict]:
    of_model = {each: _reasons.of_model(model, config, is_linear=each) for each in (False, True)}
    for name, layer in model.named_modules():
        if not isinstance(layer, (LinearBase, RoutedExperts)) or not _is_quantised(layer):
            continue
        is_linear = isinstance(layer, LinearBase)
        description = describe_linear(layer) if is_linear else describe_experts(layer)
        if description is None:
            unknown = f"we do not serve {type(method_of(layer)).__name__}"
            yield _Verdict(name, layer, "linear" if is_linear else "expert", unknown)
            continue
        kind = description.kind(layer)
        refusal = (
            of_model[is_linear]
            or _reasons.of_layer(layer, description, config)
            or _reasons.of_kind(kind)
            or description.refusal(layer, device)
        )
        yield _Verdict(name, layer, kind, refusal or description)


def _add_passes(engine: str) -> list[str]:
    """Return their keys. vLLM's compiler is imported this late since that may start CUDA."""
    if not _environment.fuses():
        return []
    if fault := first_fault(_FUSION_HOOKS):
        _report.logger().warning("%s keeps its norms and activations, because %s", engine, fault)
        return []
    from narrowgemm.integrations.vllm import _fusion_pass

    _fusion_pass.install(engine)
    return [_fusion_pass.FusionPass().uuid()]


def take_layers(engine: str, model: torch.nn.Module, device: torch.device) -> None:
    """Decide on every quantised layer before changing any, and say what became of them."""
    try:
        config = get_current_vllm_config()
        verdicts = list(_judge(model, device, config))
    except (AssertionError, AttributeError, TypeError) as error:  # What no import could show.
        stand_aside(engine, f"they are not as we know them ({type(error).__name__}: {error})")
        return
    summary, taken = Summary(engine), []
    for name, layer, kind, outcome in verdicts:
        if isinstance(outcome, str):
            _absent_kernels.require_kernel(method_of(layer), outcome)
            summary.note(kind, outcome)
        else:
            _take(layer, outcome)
            summary.note(kind, None)
            taken.append(f"{name}: {kind}, {outcome}")
    has_linear = any(isinstance(each.outcome, Linear) for each in verdicts)
    passes = _add_passes(engine) if has_linear else []
    summary.publish(is_first_rank=is_global_first_rank())
    if config.lora_config is not None:
        _lora.install(engine, reason := _lora.refusal(config))
        taken += ["LoRA"] if reason is None else []
    _graph_cache.note(taken + passes, config.compilation_config)


def take_routers(engine: str, model: torch.nn.Module, device: torch.device) -> None:
    """Those of the expert layers that are ours, once vLLM has processed the routers' weights."""
    runners = {}
    for module in model.modules():
        method = getattr(getattr(module, "routed_experts", None), "quant_method", None)
        if isinstance(method, _methods.NarrowgemmMoEMethod):
            runners[module] = method.call.options
    if not runners or not _environment.fuses() or first_fault(_ROUTING_HOOKS):
        return
    from narrowgemm.integrations.vllm import _router

    if count := sum(_router.take(*each, device) for each in runners.items()):
        say(f"{engine}: took {counted(count, 'router')}", is_first_rank=is_global_first_rank())
