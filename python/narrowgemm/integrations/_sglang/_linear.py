"""Describes SGLang's linear layers, and runs those that are ours.

FP8 layers keep SGLang's own layout, since its models, loaders and weight updates read it.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.linear import LinearBase
from torch import Tensor
from torch.nn import Parameter

from narrowgemm.integrations._routing import Function
from narrowgemm.integrations._sglang import _decision, _packed
from narrowgemm.integrations._sglang._decision import Decision
from narrowgemm.integrations._sglang._fusion import Activated, Normed
from narrowgemm.integrations.backend import Linear, Weights, untimed


class _Untransposed(NamedTuple):
    """FP8 without blocks, whose codes SGLang turns to `[K, N]` once they are loaded."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None


def _untransposed(layer: Any) -> Any:
    scale = layer.weight_scale.reshape(-1, 1)
    return _Untransposed(layer.weight.t(), scale, getattr(layer, "input_scale", None))


def _dtype(layer: Any) -> torch.dtype:
    return getattr(layer, "orig_dtype", None) or layer.params_dtype  # type: ignore[no-any-return]


def _describe_fp8(method: Any, layer: Any, parts: tuple[int, ...] = ()) -> Linear:
    block = getattr(method, "weight_block_size", None)
    scale = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    scale_format = getattr(getattr(method, "quant_config", None), "scale_fmt", None)
    return Linear(
        Weights("weight", scale, None if block is None else (block[0], block[1]), parts),
        _dtype(layer),
        "dynamic" if getattr(layer, "input_scale", None) is None else "static",
        pow2_scales=block is not None and scale_format == "ue8m0",
    )


def _scales_by_row(method: Any, layer: Any) -> Tensor | None:
    """For a layer of ours whose fused parts each have a scale of their own."""
    scale = getattr(layer, "weight_scale", None)
    if scale is None or scale.ndim != 1 or len(scale.data.unique()) == 1:
        return None
    description = _describe_fp8(method, layer, tuple(layer.logical_widths))
    if description.refusal(layer) or _decision.layout_refusal():
        return None
    copy: Any = SimpleNamespace(weight=layer.weight, weight_scale=scale)
    description.weights.prepare(copy, setattr)
    return copy.weight_scale  # type: ignore[no-any-return]


def _is_repacked(method: Any, layer: Any) -> bool:
    scale = getattr(layer, "weight_scale_inv", getattr(layer, "weight_scale", None))
    return (
        getattr(method, "use_marlin", False)
        or getattr(method, "block_fp8_as_mxfp8", False)
        or getattr(layer, "use_intel_amx_backend", False)
        or scale is None
        or scale.dtype == torch.int32
    )


def _load_fp8(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    is_deepseek_v4 = getattr(getattr(method, "quant_config", None), "is_fp4_experts", False)
    refusal = _decision.users_choice("fp8_gemm_runner_backend") or untimed(
        is_deepseek_v4, "ours beside this model's own kernels"
    )
    by_row = None if refusal or _is_repacked(method, layer) else _scales_by_row(method, layer)
    if by_row is not None:
        # SGLang would round the parts again, to their largest scale, unless all are the same.
        layer.weight_scale.data.fill_(by_row.max())
    process()
    if by_row is not None:
        layer.weight_scale = Parameter(by_row, requires_grad=False)
    if _is_repacked(method, layer):
        return Decision("fp8 linear", refusal or "SGLang repacks them for this device")
    description = _describe_fp8(method, layer)
    tensors = layer if description.weights.block else _untransposed(layer)
    refusal = refusal or description.refusal(tensors)
    call = None if refusal else description.prepare(tensors, _decision.discard)
    return Decision(description.kind(tensors), refusal, call)


def _load_mxfp8(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    description = Linear(_packed.weights(method, layer), layer.params_dtype)
    refusal = (
        _decision.users_choice("fp8_gemm_runner_backend")
        or _decision.layout_refusal()
        or description.refusal(layer)
    )
    if refusal and getattr(method, "convert_mxfp8_to_block", False):
        return _load_fp8(method, layer, process)
    if refusal:
        process()
        return Decision("mxfp8 linear", refusal)
    _decision.forbid_updates(layer)
    return Decision("mxfp8 linear", None, description.prepare(layer, _decision.discard))


def _4_bit_weights(method: Any, layer: Any) -> Weights:
    if _packed.packing(method):
        return _packed.weights(method, layer)
    if hasattr(layer, "weight_scale_2"):
        return Weights(
            "weight", "weight_scale", global_scale="weight_scale_2", global_scale_divides=False
        )
    return Weights("weight_packed", "weight_scale", global_scale="weight_global_scale")


def _load_4_bits(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    weights = _4_bit_weights(method, layer)
    description = Linear(weights, _dtype(layer), None)
    kind = description.kind(layer)
    refusal = (
        _decision.users_choice("fp4_gemm_runner_backend")
        or _decision.layout_refusal()
        or (None if isinstance(layer, LinearBase) else "SGLang reads the head's weights itself")
        or ("they scale their input for AWQ" if hasattr(layer, "pre_quant_scale") else None)
        or _packed.refusal(method)
        or description.refusal(layer)
    )
    if refusal:
        process()
        return Decision(kind, refusal)
    if weights.codes != "weight" and weights.format(layer) != "int4":
        layer.weight = layer.weight_packed  # Models look for the name that SGLang would give it.
        del layer.weight_packed
        weights = dataclasses.replace(weights, codes="weight")
    _decision.forbid_updates(layer)
    return Decision(kind, None, dataclasses.replace(description, weights=weights).prepare(layer))


def judge(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    """Take a layer, or say why not."""
    if _packed.packing(method) == "mxfp8":
        return _load_mxfp8(method, layer, process)
    load = _load_4_bits if "Fp4" in type(method).__name__ or _packed.packing(method) else _load_fp8
    return load(method, layer, process)


def tensors_of(call: Any, layer: Any) -> Any:
    """What `call` takes for the layer, whose own codes may be transposed."""
    is_transposed = call.weights.format in ("fp8-channel", "fp8-tensor")
    return _untransposed(layer) if is_transposed else layer


def _run_mlp(down: Any, tensors: Any, step: Activated, bias: Tensor | None) -> Tensor:
    x, layer = step.x, step.gate_up
    gate_up = _decision.call_of(layer)
    modules, biases = (tensors_of(gate_up, layer), tensors), (layer.bias, bias)
    run = functools.partial(gate_up.then, down, modules, biases, step.activation)
    return x.finish(run(x.x, x.norm, x.residual)) if isinstance(x, Normed) else run(x)


def _run(call: Any, layer: Any, x: Any, bias: Tensor | None, out: Tensor | None) -> Tensor:
    tensors = tensors_of(call, layer)
    result: Tensor
    if isinstance(x, Activated):
        result = _run_mlp(call, tensors, x, bias)
    elif isinstance(x, Normed):
        result = x.finish(call(tensors, x.x, bias, None, x.norm, x.residual))
    elif isinstance(x, tuple):  # A fused kernel's codes and scales, and perhaps the result's type.
        dtype = x[2] if len(x) > 2 else None
        result = call.on_codes(tensors, x[0], x[1], dtype or _dtype(layer), bias)
    elif x.dtype == torch.float8_e4m3fn:
        result = call.on_codes(tensors, x, layer.input_scale, _dtype(layer), bias)
    else:
        return call(tensors, x, bias, out)  # type: ignore[no-any-return]
    return result if out is None else out.copy_(result)


def run(original: Function, method: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    """The hook on a method's `apply`."""
    call = _decision.call_of(layer)
    return original(method, layer, x, bias) if call is None else _run(call, layer, x, bias, None)


def run_into(
    original: Function, method: Any, layer: Any, x: Any, output: Tensor, bias: Tensor | None = None
) -> Any:
    """The hook on its form that fills the caller's tensor."""
    call = _decision.call_of(layer)
    if call is None:
        return original(method, layer, x, output, bias)
    return _run(call, layer, x, bias, output)
