"""Describes vLLM's freshly loaded layers.

Methods are known by their exact class, since a subclass may store or compute something else.
"""

from typing import Any

from narrowgemm._settings import settings
from narrowgemm.integrations.backend import Activations, Experts, Linear, Weights

# As it is before vLLM turns on DeepGEMM's PDL, which is ours too under `narrowgemm run`.
_DEPENDENT_LAUNCH = settings().dependent_launch

_LINEAR_METHODS = (
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "CompressedTensorsW4A4Fp4",
    "ModelOptLinearMethod",
    # Release 0.26 has a class for each of ModelOpt's formats.
    "ModelOptFp8LinearMethod",
    "ModelOptFp8PcPtLinearMethod",
    "ModelOptFp8PbWoLinearMethod",
    "ModelOptNvFp4LinearMethod",
    "ModelOptNvFp4W4A16LinearMethod",
)
_MODELOPT_VARIANTS = ("FormatScheme", "_Fp8PbWoPartialBlock", "_DropInputScale")
_EXPERT_METHODS = (
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptNvFp4FusedMoE",
)


def method_of(layer: Any) -> Any:
    """The object that has made the layer's parameters, and has chosen vLLM's kernel."""
    is_compressed = type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod"
    return layer.scheme if is_compressed else layer.quant_method


def _is_one_of(value: object, names: tuple[str, ...]) -> bool:
    return type(value).__name__ in names and type(value).__module__.startswith("vllm.")


def _first(layer: Any, *names: str) -> str | None:
    return next((name for name in names if getattr(layer, name, None) is not None), None)


def _weights(layer: Any, name: str, parts: tuple[int, ...], block: list[int] | None) -> Weights:
    global_scale = _first(layer, f"{name}_global_scale", f"{name}_scale_2")
    return Weights(
        codes=_first(layer, f"{name}_packed") or name,
        scale=_first(layer, f"{name}_scale_inv") or f"{name}_scale",
        block=None if block is None else (block[0], block[1]),
        parts=parts,
        global_scale=global_scale,
        global_scale_divides=global_scale != f"{name}_scale_2",
    )


def _activations(layer: Any, scale: str) -> Activations:
    return "static" if _first(layer, scale) else "dynamic"


def describe_linear(layer: Any) -> Linear | None:
    """None for a method that we do not know."""
    method = method_of(layer)
    if not _is_one_of(method, _LINEAR_METHODS):
        return None
    activations = _activations(layer, "input_scale")
    if type(method).__name__ == "ModelOptLinearMethod":
        if not _is_one_of(method.fmt, _MODELOPT_VARIANTS):
            return None
        activations = None if method.spec.activation is None else activations
    block = getattr(layer, "weight_block_size", None)
    weights = _weights(layer, "weight", tuple(layer.logical_widths), block)
    return Linear(weights, layer.params_dtype, activations, dependent_launch=_DEPENDENT_LAUNCH)


def describe_experts(layer: Any) -> Experts | None:
    """None for a method that we do not know."""
    method, config = layer.quant_method, layer.moe_config
    if not _is_one_of(method, _EXPERT_METHODS):
        return None
    # For a shard that cuts through blocks, vLLM repeats the scales over smaller ones.
    block = getattr(method, "scale_block_size", None) or getattr(layer, "weight_block_size", None)
    tunings = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")
    return Experts(
        gate_up=_weights(layer, "w13_weight", (layer.intermediate_size_per_partition,) * 2, block),
        down=_weights(layer, "w2_weight", (), block),
        dtype=config.in_dtype,
        activations=_activations(layer, "w13_input_scale"),
        activation=layer.activation.value,
        has_biases=config.has_bias,
        is_clamped=bool(_first(layer, *tunings) or _first(config, *tunings)),
        weighs_input=layer.apply_router_weight_on_input,
        dependent_launch=_DEPENDENT_LAUNCH,
    )
