"""Describes vLLM's freshly loaded layers.

Methods are known by their exact class, since a subclass may store or compute something else.
"""

import dataclasses
from collections.abc import Container
from typing import Any

from narrowgemm._settings import settings
from narrowgemm._steps import Activation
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
# The methods whose formats say nothing in their tensors' dtypes, with `Weights.packing`.
_PACKED_LINEAR_METHODS = {
    "AutoAWQMarlinLinearMethod": "awq",
    "AutoGPTQLinearMethod": "gptq",
    "CompressedTensorsW4A4Mxfp4": "mxfp4",
    "CompressedTensorsW8A8Mxfp8": "mxfp8",
    "CompressedTensorsWNA16": "compressed-tensors",
    "ModelOptMxFp8LinearMethod": "mxfp8",
}
_PACKED_EXPERT_METHODS = {
    "AutoAWQMoEMethod": "awq",
    "AutoGPTQMoEMethod": "gptq",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "CompressedTensorsWNA16MoEMethod": "compressed-tensors",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "Mxfp4MoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
}
_TUNINGS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")
_PLAIN_ACTIVATIONS = {
    "silu": Activation("swiglu"),
    "gelu": Activation("geglu"),
    "gelu_tanh": Activation("geglu-tanh"),
    "relu2_no_mul": Activation("relu2"),
    "swigluoai": Activation("gpt-oss", interleaved=True),
}


def method_of(layer: Any) -> Any:
    """The object that has made the layer's parameters, and has chosen vLLM's kernel."""
    is_compressed = type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod"
    return layer.scheme if is_compressed else layer.quant_method


def is_one_of(value: object, names: Container[str]) -> bool:
    """Whether its exact class is one of these of vLLM's."""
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


def _packed(layer: Any, name: str, method: Any, packing: Any) -> Weights | None:
    """None for other than 4 bits, for a permuted K, and for stacks that are stored transposed."""
    config: Any = getattr(method, "quant_config", None)
    is_permuted = getattr(method, "has_g_idx", False) or getattr(config, "desc_act", False)
    is_int8 = any(x.quant_type.size_bits != 4 for x in (method, config) if hasattr(x, "quant_type"))
    is_stack = name != "weight" and packing == "compressed-tensors"
    if is_permuted or is_int8 or (is_stack and getattr(method, "is_transposed", True)):
        return None
    if packing in ("gptq", "awq"):  # vLLM takes only symmetric GPTQ.
        stack = name.removesuffix("weight")
        zeros = None if packing == "gptq" else f"{stack}qzeros"
        return Weights(f"{stack}qweight", f"{stack}scales", packing=packing, zero_point=zeros)
    plain, zero_point = _weights(layer, name, (), None), _first(layer, f"{name}_zero_point")
    return dataclasses.replace(plain, packing=packing, zero_point=zero_point)


def _activations(layer: Any, scale: str) -> Activations:
    return "static" if _first(layer, scale) else "dynamic"


def describe_linear(layer: Any) -> Linear | None:
    """None for a method that we do not know."""
    method = method_of(layer)
    if is_one_of(method, _PACKED_LINEAR_METHODS):
        packed = _packed(layer, "weight", method, _PACKED_LINEAR_METHODS[type(method).__name__])
        if packed is None:
            return None
        return Linear(packed, layer.params_dtype, dependent_launch=_DEPENDENT_LAUNCH)
    if not is_one_of(method, _LINEAR_METHODS):
        return None
    activations = _activations(layer, "input_scale")
    block = getattr(layer, "weight_block_size", None)
    weights = _weights(layer, "weight", tuple(layer.logical_widths), block)
    if type(method).__name__ == "ModelOptLinearMethod":
        if not is_one_of(method.fmt, _MODELOPT_VARIANTS):
            return None
        activations = None if method.spec.activation is None else activations
        if weights.block == (1, 32):
            weights = dataclasses.replace(weights, block=None, packing="mxfp8")
    return Linear(weights, layer.params_dtype, activations, dependent_launch=_DEPENDENT_LAUNCH)


def _activation(layer: Any) -> Activation | str:
    def setting(name: str) -> Any:
        given = getattr(layer, name, None)
        return getattr(layer.moe_config, name, None) if given is None else given

    name, tuning = layer.activation.value, map(setting, _TUNINGS)
    match name, *tuning:
        case ("silu", int() | float() as limit, None | 1, None | 0):
            return Activation("swiglu", limit)
        case ("swigluoai_uninterleave", int() | float() as limit, int() | float() as alpha, 1):
            return Activation("gpt-oss", limit, alpha=alpha)
        case ("situ", None, None, None) if beta := setting("activation_situ_beta"):
            return Activation("situ", beta=beta, linear_beta=setting("activation_situ_linear_beta"))
        case (_, None, None, None):
            return _PLAIN_ACTIVATIONS.get(name, name)
    return f"{name} with a limit or a factor of its own"


def _stacks(layer: Any) -> tuple[Weights | None, Weights | None]:
    method, names = layer.quant_method, ("w13_weight", "w2_weight")
    if is_one_of(method, _PACKED_EXPERT_METHODS):
        packing = _PACKED_EXPERT_METHODS[type(method).__name__]
        return _packed(layer, names[0], method, packing), _packed(layer, names[1], method, packing)
    if not is_one_of(method, _EXPERT_METHODS):
        return None, None
    stored, width = getattr(layer, "weight_block_size", None), layer.intermediate_size_per_partition
    block = getattr(method, "scale_block_size", None) or stored
    start = layer.moe_config.tp_rank * width if stored == [128, 128] != block else None
    gate_up = _weights(layer, names[0], (width,) * (1 + layer.activation.is_gated), block)
    down = _weights(layer, names[1], (), block)
    return dataclasses.replace(gate_up, start=start), dataclasses.replace(down, start=start)


def describe_experts(layer: Any) -> Experts | None:
    """None for a method that we do not know."""
    gate_up, down = _stacks(layer)
    biases = _first(layer, "w13_bias"), _first(layer, "w2_bias")
    if gate_up and gate_up.packing == "gptq":  # Its biases are zeros, unless they were loaded.
        if getattr(layer, "_loaded_expert_biases", None):
            return None
        biases = None, None
    if gate_up is None or down is None or layer.moe_config.has_bias != all(biases):
        return None
    return Experts(
        gate_up,
        down,
        layer.moe_config.in_dtype,
        _activations(layer, "w13_input_scale"),
        activation=_activation(layer),
        biases=biases,
        weighs_input=layer.apply_router_weight_on_input,
        dependent_launch=_DEPENDENT_LAUNCH,
    )
