"""Describes SGLang's expert layers, and runs those that are ours.

We stand in for its Triton, Marlin and FlashInfer runners, and SGLang goes on seeing those. So ids
are local or global, and `routed_scaling_factor` is the router's or ours, as they would be there.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_device, get_exec, get_parallel
from sglang.srt.utils import is_cpu
from torch import Tensor

from narrowgemm._steps import Activation
from narrowgemm.integrations._routing import Function
from narrowgemm.integrations._sglang import _decision, _lora, _packed
from narrowgemm.integrations._sglang._absent_kernels import has_our_zero_points
from narrowgemm.integrations._sglang._decision import Decision
from narrowgemm.integrations.backend import Experts, Weights, first_reason, untimed

_CLAMPS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
_BIASES = ("w13_weight_bias", "w2_weight_bias")
_PLAIN_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu-tanh",
    "relu2 without a gate": "relu2",
}
_FLASHINFER = "Mxfp4FlashinferCutlassMoEMethod"  # DeepSeek V4's on Hopper.
# Of `MoeRunnerConfig`. Any other field, also a later release's, must have its default.
_UNDERSTOOD = (
    *_CLAMPS,
    "activation",
    "apply_router_weight_on_input",
    "gate_up_interleaved",  # Read only beside `gemm1_alpha`.
    "hidden_size",
    "inplace",
    "intermediate_size_per_partition",
    "is_gated",
    "layer",
    "layer_id",
    "num_experts",
    "num_fused_shared_experts",
    "num_local_experts",
    "params_dtype",
    "routed_scaling_factor",
    "routing_method_type",
    "runner_backend",
    "top_k",
)


class _Fp8Stacks(NamedTuple):
    w13_weight: Tensor
    w13_weight_scale: Tensor
    w2_weight: Tensor
    w2_weight_scale: Tensor
    w13_weight_bias: Tensor | None
    w2_weight_bias: Tensor | None
    w13_input_scale: Tensor | None
    w2_input_scale: Tensor | None


def _stacks(info: Any) -> Any:
    """What SGLang gives its Triton runner, with three dimensions for scales of any kind."""
    first, second = (
        scale if scale.ndim == 3 else scale.reshape(len(scale), -1, 1)
        for scale in (info.w13_scale, info.w2_scale)
    )
    others = info.b13, info.b2, info.a13_scale, info.a2_scale
    return _Fp8Stacks(info.w13_weight, first, info.w2_weight, second, *others)


def _settings_refusal(method: Any, layer: Any, *runners: str) -> str | None:
    draft = layer.is_draft and _decision.users_choice("speculative_moe_runner_backend")
    if choice := draft or _decision.users_choice("moe_runner_backend"):
        return choice
    if not get_moe_a2a_backend().is_none():
        return f"--moe-a2a-backend is {get_moe_a2a_backend().value}"
    if reason := _lora.experts_refusal(layer):
        return reason
    if method is not layer.quant_method and method is not getattr(layer, "scheme", None):
        return f"they run on {type(layer.quant_method).__name__}"
    if layer.with_bias and not all(hasattr(layer, name) for name in _BIASES):
        return "their method has no biases, and the model has"
    if (backend := getattr(layer.runner_backend, "value", None)) not in runners:
        return f"SGLang has chosen {backend} for this model"
    config = layer.moe_runner_config
    for field in dataclasses.fields(config):
        if field.name not in _UNDERSTOOD and getattr(config, field.name) != field.default:
            return f"the model sets {field.name}"
    return None


def _activation(config: Any) -> Activation | str:
    name: Any = config.activation if config.is_gated else f"{config.activation} without a gate"
    match name, *(getattr(config, each) for each in _CLAMPS):
        case (_, None, None, None, None) if name in _PLAIN_ACTIVATIONS:
            return Activation(_PLAIN_ACTIVATIONS[name])
        case ("silu", None, None, None, limit):
            return Activation("swiglu", limit)
        case ("silu", int() | float() as alpha, None | 1, int() | float() as limit, None):
            return Activation("gpt-oss", limit, config.gate_up_interleaved, alpha)
        case ("situ", beta, None, linear_beta, None):
            return Activation("situ", beta=4.0 if beta is None else beta, linear_beta=linear_beta)
        case (_, None, None, None, None):
            return str(name)
    return f"{name} with a limit or a factor of its own"


def _describe(layer: Any, gate_up: Weights, down: Weights) -> Experts:
    config = layer.moe_runner_config
    parts = (layer.intermediate_size_per_partition,) * (1 + config.is_gated)
    return Experts(
        dataclasses.replace(gate_up, parts=parts),
        down,
        config.params_dtype,
        "dynamic" if getattr(layer, "w13_input_scale", None) is None else "static",
        global_experts=config.num_experts,
        activation=_activation(config),
        biases=_BIASES if layer.with_bias else (None, None),
        weighs_input=config.apply_router_weight_on_input,
    )


def _load_cut_blocks(
    layer: Any, description: Experts, refusal: str | None, process: Callable[[], None]
) -> Decision:
    """Our scales get names of their own, since tokens that come quantised still go to Triton."""
    process()
    start, stacks = layer.moe_tp_rank * layer.intermediate_size_per_partition, {}
    for field, name in (("gate_up", "w13_weight_scale"), ("down", "w2_weight_scale")):
        setattr(layer, name, getattr(layer, f"{name}_inv"))
        stacks[field] = dataclasses.replace(getattr(description, field), start=start)
    description = dataclasses.replace(description, **stacks)
    kind = description.kind(layer)
    if refusal := refusal or _decision.layout_refusal() or description.refusal(layer):
        del layer.w13_weight_scale, layer.w2_weight_scale
        return Decision(kind, refusal)
    _decision.forbid_updates(layer)
    return Decision(kind, None, description.prepare(layer))


def _load_fp8(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    block = getattr(method, "weight_block_size", None)
    down_block = getattr(method, "w2_weight_block_size", None) or block
    description = _describe(
        layer,
        Weights("w13_weight", "w13_weight_scale", block and tuple(block)),
        Weights("w2_weight", "w2_weight_scale", down_block and tuple(down_block)),
    )
    kind = "fp8-block expert" if block else "fp8 expert"
    refusal = _settings_refusal(method, layer, "triton")
    is_stored = layer.w13_weight.dtype == torch.float8_e4m3fn
    if down_block != block and method.quant_config.weight_block_size == [128, 128]:
        return _load_cut_blocks(layer, description, refusal, process)
    if is_stored and not block and layer.w13_weight_scale.ndim < 3:
        # SGLang would round each expert's gate and up again, to the larger of their scales.
        refusal = refusal or description.refusal(layer) or _decision.layout_refusal()
        if not refusal:
            _decision.forbid_updates(layer)
            return Decision(description.kind(layer), None, description.prepare(layer))
    process()
    if refusal or getattr(layer, "use_intel_amx_backend", False):
        return Decision(kind, refusal or "SGLang repacks them for this device")
    stacks = _stacks(method.get_triton_quant_info(layer))
    refusal = description.refusal(stacks)
    call = None if refusal else description.prepare(stacks, _decision.discard)
    return Decision(description.kind(stacks), refusal, call)


def _describe_nvfp4(layer: Any, codes: str, global_scale: str, *, divides: bool) -> Experts:
    gate_up, down = (
        Weights(
            f"{stack}_{codes}",
            f"{stack}_weight_scale",
            global_scale=f"{stack}_{global_scale}",
            global_scale_divides=divides,
        )
        for stack in ("w13", "w2")
    )
    return _describe(layer, gate_up, down)


def _load_nvfp4(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    divides = hasattr(layer, "w13_weight_packed")
    stored, processed = ("weight_packed", "weight_global_scale"), ("weight", "weight_scale_2")
    description = _describe_nvfp4(layer, *(stored if divides else processed), divides=divides)
    is_plain = type(layer) is FusedMoE and not getattr(layer, "inference_moe_w13_interleaved", 0)
    refusal = (
        _settings_refusal(method, layer, "marlin")
        or _decision.layout_refusal()
        or (None if is_plain else "the model has its own layout for them")
        or (layer.moe_runner_config.gemm1_alpha and "Marlin has its own order of gate and up")
        or description.refusal(layer)
    )
    if refusal:
        process()
        return Decision("nvfp4 expert", refusal)
    if divides:  # On its way to the runner, SGLang reads the names that it would give them.
        for stack in ("w13", "w2"):
            for old, new in zip(stored, processed, strict=True):
                setattr(layer, f"{stack}_{new}", getattr(layer, f"{stack}_{old}"))
                delattr(layer, f"{stack}_{old}")
    _decision.forbid_updates(layer)
    call = _describe_nvfp4(layer, *processed, divides=divides).prepare(layer)
    return Decision("nvfp4 expert", None, call)


def _runners(method: Any) -> tuple[str, ...]:
    """Those that we stand in for, under a packed format's method."""
    if _packed.packing(method) == "mxfp8":
        return ("triton",)
    if type(method).__name__ == "Mxfp4MoEMethod" and not is_cpu():
        return ("marlin", "triton")  # For Triton, SGLang would widen the weights to 16 bits.
    return ("flashinfer_mxfp4" if type(method).__name__ == _FLASHINFER else "marlin",)


def _packed_refusal(method: Any, layer: Any, description: Experts) -> str | None:
    config, name = layer.moe_runner_config, type(method).__name__
    activation, is_fp8 = description.activation, _packed.packing(method) == "mxfp8"
    is_scaled = config.routed_scaling_factor not in (None, 1)
    is_scaled_by_router = is_scaled and layer.should_fuse_routed_scaling_factor_in_topk
    has_other_zeros = not (getattr(method, "sym", True) or has_our_zero_points(layer))
    return first_reason(
        (type(layer) is not FusedMoE, "the model has its own layout for them"),
        (
            isinstance(activation, Activation)
            and activation.interleaved
            and not (is_fp8 or name == "Mxfp4MoEMethod"),
            "their method has its own order of gate and up",
        ),
        (
            is_scaled_by_router and get_device().device == "cpu",
            "on the CPU, models apply their scaling factor a second time",
        ),
        (
            _packed.cuts_groups(method, layer.intermediate_size_per_partition),
            "a shard ends inside a group",
        ),
        (has_other_zeros, "SGLang has its own order of zero points"),
        (
            name == _FLASHINFER and get_exec().moe.flashinfer_mxfp4_moe_precision == "fp8",
            "--flashinfer-mxfp4-moe-precision is fp8",
        ),
        (
            name == _FLASHINFER and layer.moe_ep_size > 1 and layer.num_fused_shared_experts,
            "their ids are global, and every rank has the shared experts",
        ),
    ) or untimed(
        _packed.packing(method) == "mxfp4"
        and (is_scaled or layer.runner_backend.value != "marlin"),
        "MXFP4 experts like DeepSeek V4's and Kimi K3's",
    )


def _put_gate_first(layer: Any, weights: Weights) -> None:
    for name in (weights.codes, weights.scale):
        for matrix in getattr(layer, name).data.view(torch.uint8):
            matrix.copy_(matrix.roll(len(matrix) // 2, 0))


def _load_packed(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    description = _describe(layer, *(_packed.weights(method, layer, x) for x in ("w13_", "w2_")))
    kind = description.kind(layer)
    refusal = (
        _settings_refusal(method, layer, *_runners(method))
        or _decision.layout_refusal()
        or _packed.refusal(method)
        or _packed_refusal(method, layer, description)
        or description.refusal(layer)
    )
    if refusal and has_our_zero_points(layer):
        raise NotImplementedError(
            f"SGLang cannot read these experts' zero points, and narrowgemm leaves them: {refusal}"
        )
    if refusal:
        process()
        return Decision(kind, refusal)
    if type(method).__name__ == _FLASHINFER:  # It has up before the gate, and global ids.
        _put_gate_first(layer, description.gate_up)
        first = layer.moe_ep_rank * layer.num_local_experts
        description = dataclasses.replace(description, first_expert=first)
    _decision.forbid_updates(layer)
    return Decision(kind, None, description.prepare(layer))


def judge(method: Any, layer: Any, process: Callable[[], None]) -> Decision:
    """Take a layer, or say why not."""
    if _packed.packing(method):
        return _load_packed(method, layer, process)
    load = _load_nvfp4 if "fp4" in type(method).__name__.lower() else _load_fp8
    return load(method, layer, process)


def leave_scaling_to_the_model(model: Any) -> None:
    """SGLang's CPU kernels ignore `routed_scaling_factor`, so there its models apply it."""
    for layer in model.modules():
        if isinstance(layer, FusedMoE) and _decision.call_of(layer) is not None:
            layer.moe_runner_config.routed_scaling_factor = None


def _routing(topk: Any) -> tuple[Tensor, Tensor]:
    if hasattr(topk, "topk_ids"):
        return topk.topk_ids, topk.topk_weights
    if hasattr(topk, "to_standard"):  # FlashInfer's runner routes such tokens itself.
        return _routing(topk.to_standard())
    packed = topk.packed_topk_ids  # Each word has an id above the bits of a bfloat16 weight.
    return packed >> 16, (packed << 16).view(torch.float32)


def run(
    original: Function,
    runner: Any,
    dispatch_output: Any,
    quant_info: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The hook on `MoeRunner.run`."""
    config = runner.config
    call = _decision.call_of(config.layer)
    is_fp8 = call is not None and "fp8" in call.gate_up.format
    # Beside tokens that are already quantised, the 16-bit ones may be an empty placeholder.
    if call is None or (is_fp8 and dispatch_output.hidden_states_pre_quant is not None):
        return original(runner, dispatch_output, quant_info, *args, **kwargs)
    tensors = config.layer if _decision.is_rearranged(config.layer) else _stacks(quant_info)
    return _run(call, config, tensors, dispatch_output, kwargs.get("lora_info"))


def run_scheme(original: Function, scheme: Any, layer: Any, dispatch_output: Any) -> Any:
    """The hook on the methods and schemes that reach for their own kernel's tensors."""
    call = _decision.call_of(layer)
    if call is None:
        return original(scheme, layer, dispatch_output)
    return _run(call, layer.moe_runner_config, layer, dispatch_output)


def _run(call: Any, config: Any, tensors: Any, dispatch_output: Any, lora: Any = None) -> Any:
    is_fp8 = "fp8" in call.gate_up.format
    out = x = dispatch_output.hidden_states
    if not (is_fp8 and config.inplace):  # Models count on Marlin to keep `x`.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)
    is_scaled = config.layer.should_fuse_routed_scaling_factor_in_topk
    factor = None if is_scaled else config.routed_scaling_factor
    call(
        tensors,
        x,
        *_routing(dispatch_output.topk_output),
        scale=1.0 if factor is None else factor,
        out=out,
        **_lora.expert_adapters(lora, x),
    )
    return StandardCombineInput(hidden_states=out)
