"""Checks SGLang's hooks, and attaches to them."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from narrowgemm._settings import configure, settings
from narrowgemm.integrations import _environment
from narrowgemm.integrations._routing import Function
from narrowgemm.integrations._sglang import _absent_kernels, _kernels, _llama
from narrowgemm.integrations.backend import first_fault, hooks_are_in_place, stand_aside

ENGINE = f"SGLang {sglang.__version__}"

_CONTEXT = "sglang.srt.runtime_context"
_LAYERS = "sglang.srt.layers"
_QUANTIZATION = f"{_LAYERS}.quantization"
_MODELOPT = f"{_QUANTIZATION}.modelopt_quant"
_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes"
_AWQ, _GPTQ = f"{_QUANTIZATION}.awq.schemes", f"{_QUANTIZATION}.gptq.schemes"
_RUNNER = f"{_LAYERS}.moe.moe_runner"
_LOAD = "process_weights_after_loading"

# The classes that we hook, by their names. Those of linear layers come with the methods that run.
_LINEAR = {
    f"{_QUANTIZATION}.fp8:Fp8LinearMethod": ("apply",),
    f"{_QUANTIZATION}.w8a8_fp8:W8A8Fp8LinearMethod": ("apply",),
    f"{_MODELOPT}:ModelOptFp8LinearMethod": ("apply",),
    f"{_MODELOPT}:ModelOptFp4LinearMethod": ("apply",),
    f"{_MODELOPT}:ModelOptNvFp4A16LinearMethod": ("apply",),
    f"{_SCHEMES}:CompressedTensorsW8A8Fp8": ("apply_weights", "apply_weights_into"),
    f"{_SCHEMES}:CompressedTensorsW4A16Fp4": ("apply_weights",),
    f"{_SCHEMES}:CompressedTensorsW4A16Mxfp4": ("apply_weights",),
    f"{_SCHEMES}:CompressedTensorsW8A8MXFp8": ("apply_weights",),
    f"{_SCHEMES}:CompressedTensorsWNA16": ("apply_weights",),
    f"{_AWQ}:AWQMarlinLinearScheme": ("apply_weights",),
    f"{_GPTQ}:GPTQMarlinLinearScheme": ("apply_weights",),
}
# These do not go through the runner with the tensors as they were loaded.
_EXPERT_SCHEMES = {
    f"{_SCHEMES}:CompressedTensorsW4A16Mxfp4MoE": "apply_weights",
    f"{_SCHEMES}:CompressedTensorsWNA16MoE": "apply_weights",
    f"{_AWQ}:AWQMoEScheme": "apply_weights",
    f"{_GPTQ}:GPTQMarlinMoEScheme": "apply_weights",
    f"{_QUANTIZATION}.mxfp4_flashinfer_cutlass_moe:Mxfp4FlashinferCutlassMoEMethod": "apply",
}
_EXPERTS = (
    *_EXPERT_SCHEMES,
    f"{_QUANTIZATION}.fp8:Fp8MoEMethod",
    f"{_QUANTIZATION}.w8a8_fp8:W8A8FP8MoEMethod",
    f"{_QUANTIZATION}.mxfp4:Mxfp4MoEMethod",
    f"{_MODELOPT}:ModelOptFp8MoEMethod",
    f"{_MODELOPT}:ModelOptNvFp4FusedMoEMethod",
    f"{_SCHEMES}:CompressedTensorsW8A8Fp8MoE",
    f"{_SCHEMES}:CompressedTensorsW4A16Nvfp4MoE",
)
_LOADS = [f"{kind}.{_LOAD}" for kind in (*_LINEAR, *_EXPERTS)]
_RUNS = [f"{kind}.{run}" for kind in _LINEAR for run in _LINEAR[kind]]
_RUN_SCHEMES = [f"{kind}.{run}" for kind, run in _EXPERT_SCHEMES.items()]
_RUN_EXPERTS = f"{_RUNNER}.runner:MoeRunner.run"
_LOAD_MODEL = "sglang.srt.model_executor.model_runner:ModelRunner.load_model"
_SET_UP_DEEP_GEMM = f"{_LAYERS}.deep_gemm_wrapper.entrypoint:update_deep_gemm_config"

_NEEDED = {
    **dict.fromkeys(_LOADS, ("layer",)),
    **dict.fromkeys(_RUNS, ("layer", "x", "bias")),
    **dict.fromkeys(_RUN_SCHEMES, ("layer", "dispatch_output")),
    **dict.fromkeys(_absent_kernels.LAYER_HOOKS, ()),
    _RUN_EXPERTS: ("dispatch_output", "quant_info"),
    _LOAD_MODEL: (),
    _SET_UP_DEEP_GEMM: (),
    _CONTEXT: (
        "get_device",
        "get_exec",
        "get_forward",
        "get_lora",
        "get_model",
        "get_parallel",
        "get_platform",
        "get_server_args",
    ),
    "sglang.srt.server_args:ServerArgs": (
        "enable_lora",
        "fp4_gemm_runner_backend",
        "fp8_gemm_runner_backend",
        "load_format",
        "lora_paths",
        "lora_target_modules",
        "moe_runner_backend",
        "speculative_moe_runner_backend",
        "weight_cache_mode",
    ),
    "sglang.srt.distributed.device_communicators.pynccl_allocator:use_symmetric_memory": (
        "disabled",
    ),
    "sglang.srt.model_executor.model_runner_components.weight_updater": (
        "_unsupported_derived_weight_cache_error",
    ),
    f"{_LAYERS}.dp_attention:is_allocation_symmetric": (),
    f"{_LAYERS}.linear:LinearBase": (),
    f"{_LAYERS}.moe.fused_moe_triton.layer:FusedMoE": (),
    f"{_LAYERS}.moe.utils:get_moe_a2a_backend": (),
    f"{_LAYERS}.moe.token_dispatcher.standard:StandardCombineInput": ("hidden_states",),
    f"{_LAYERS}.moe.token_dispatcher.standard:StandardDispatchOutput": (
        "hidden_states",
        "hidden_states_pre_quant",
        "topk_output",
    ),
    f"{_RUNNER}.base:MoeRunnerConfig": (
        "activation",
        "apply_router_weight_on_input",
        "inplace",
        "is_gated",
        "layer",
        "routed_scaling_factor",
    ),
    f"{_RUNNER}.triton:TritonMoeQuantInfo": (
        "a13_scale",
        "a2_scale",
        "b13",
        "b2",
        "w13_weight",
        "w13_scale",
        "w2_weight",
        "w2_scale",
    ),
}


def _hook(hooks: Mapping[str, Function]) -> None:
    source = HookSource("narrowgemm", "narrowgemm")
    for target, hook in hooks.items():
        HookRegistry.register(target.replace(":", "."), hook, HookType.AROUND, source=source)


def _keep_our_pdl(original: Function, *args: Any, **kwargs: Any) -> None:
    """SGLang turns DeepGEMM's PDL on beside every kernel, and ours loses after one of torch's."""
    before = settings().dependent_launch
    original(*args, **kwargs)
    configure(dependent_launch=before)


def _are_hooks_usable() -> bool:
    if not hooks_are_in_place(ENGINE, _NEEDED):
        return False
    for target in (*_LOADS, *_RUNS, *_RUN_SCHEMES):
        parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
        if new := parameters.keys() - {"self", "layer", "x", "output", "bias", "dispatch_output"}:
            stand_aside(ENGINE, f"{target} now takes {', '.join(sorted(new))}")
            return False
    return True


@functools.cache
def _hook_llama() -> None:
    if first_fault({_llama.LOAD: ()}) is None:
        _hook({_llama.LOAD: _llama.load_weights})
        HookRegistry.apply_hooks()


def _hook_lora() -> None:
    from narrowgemm.integrations._sglang import _lora

    if hooks := _lora.hooks(ENGINE):
        _hook(hooks)
        HookRegistry.apply_hooks()


@functools.cache
def _hook_layers() -> None:
    """Change no layer unless every hook is in place."""
    if not _are_hooks_usable():
        return
    from narrowgemm.integrations._sglang import _decision, _experts, _fusion, _linear

    def load_model(original: Function, runner: Any, *args: Any, **kwargs: Any) -> Any:
        _hook_llama()
        result = original(runner, *args, **kwargs)
        _decision.conclude(ENGINE, runner.model)
        _fusion.conclude(ENGINE, runner.model)
        _hook_lora()
        if runner.device == "cpu":
            _experts.leave_scaling_to_the_model(runner.model)
        return result

    for kinds, judge in ((_LINEAR, _linear.judge), (_EXPERTS, _experts.judge)):
        for kind in kinds:
            name = kind.partition(":")[2]
            _hook({f"{kind}.{_LOAD}": functools.partial(_decision.decide, name, judge)})
    _hook({run: _linear.run_into if run.endswith("_into") else _linear.run for run in _RUNS})
    _hook(dict.fromkeys(_RUN_SCHEMES, _experts.run_scheme) | _absent_kernels.LAYER_HOOKS)
    _hook({_RUN_EXPERTS: _experts.run, _LOAD_MODEL: load_model, _SET_UP_DEEP_GEMM: _keep_our_pdl})


def _hook_layers_once_imported(original: Function, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if _QUANTIZATION in sys.modules:
        _hook_layers()
        HookRegistry.apply_hooks()


@functools.cache
def install() -> None:
    """Register our hooks, for SGLang to apply."""
    # Importing the layers initialises CUDA, and reads variables that a launcher has yet to set.
    if _QUANTIZATION in sys.modules:
        _hook_layers()
    else:
        _hook({f"{_CONTEXT}.RuntimeContext.set_server_args": _hook_layers_once_imported})
    if not _environment.has_stood_aside():
        _hook(_kernels.hooks())
        if _environment.is_forced():
            _hook(_absent_kernels.ARGUMENT_HOOKS)
