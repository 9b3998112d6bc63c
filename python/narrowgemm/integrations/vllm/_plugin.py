"""Checks vLLM's hooks, and attaches to them."""

import functools
import os
from typing import Any

import vllm

from narrowgemm.integrations import _deep_gemm, _environment, _routing
from narrowgemm.integrations.backend import hooks_are_in_place
from narrowgemm.integrations.vllm import _absent_kernels

ENGINE = f"vLLM {vllm.__version__}"

_EXECUTOR = "vllm.model_executor"
_MOE = f"{_EXECUTOR}.layers.fused_moe"
_HOOKS = {
    "vllm.config:get_current_vllm_config": (),
    "vllm.config.kernel:KernelConfig": ("linear_backend", "moe_backend"),
    "vllm.distributed.parallel_state:is_global_first_rank": (),
    "vllm.envs": ("compile_factors", "environment_variables"),
    f"{_EXECUTOR}.model_loader.base_loader:process_weights_after_loading": (
        "model",
        "model_config",
        "target_device",
    ),
    f"{_EXECUTOR}.utils:replace_parameter": ("layer", "param_name"),
    f"{_EXECUTOR}.layers.linear:LinearBase": (),
    f"{_EXECUTOR}.layers.linear:LinearMethodBase.apply": ("layer", "x", "bias"),
    f"{_MOE}.config:FusedMoEConfig": (
        "activation",
        "dp_size",
        "has_bias",
        "in_dtype",
        "is_lora_enabled",
        "is_sequence_parallel",
        "moe_backend",
        "pcp_size",
        "swiglu_limit",
    ),
    f"{_MOE}.config:FusedMoEParallelConfig": ("enable_eplb",),
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.apply": (
        "layer",
        "x",
        "topk_weights",
        "topk_ids",
        "shared_experts",
        "shared_experts_input",
    ),
    f"{_MOE}.routed_experts:RoutedExperts": ("expert_map", "forward_modular"),
    f"{_MOE}.routed_experts:RoutedExperts.__init__": ("apply_router_weight_on_input",),
}
_UE8M0 = "VLLM_USE_DEEP_GEMM_E8M0"


def _rounds_to_ue8m0() -> bool:
    """vLLM's switch, off by default on Hopper, where DeepGEMM takes the scales as stored."""
    if _UE8M0 in os.environ:
        return bool(int(os.environ[_UE8M0]))
    capability = vllm.platforms.current_platform.get_device_capability()
    return capability is None or not _routing.is_tuned(capability.to_int())


@functools.cache
def install() -> None:
    """Change nothing unless every hook is in place."""
    forced = _absent_kernels.MODULES if _environment.is_forced() else ()
    if not hooks_are_in_place(ENGINE, _HOOKS | dict.fromkeys(forced, ())):
        return
    from vllm import envs
    from vllm.model_executor.model_loader import base_loader

    from narrowgemm.integrations.vllm import _graph_cache, _takeover

    process = base_loader.process_weights_after_loading

    @functools.wraps(process)
    def take_and_process(
        model: Any, model_config: Any, target_device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _takeover.take_layers(ENGINE, model, target_device)
        _deep_gemm.give_back()  # Only the layers that we have left to vLLM still call it.
        result = process(model, model_config, target_device, *args, **kwargs)
        _takeover.take_routers(ENGINE, model, target_device)
        return result

    base_loader.process_weights_after_loading = take_and_process
    _graph_cache.install()
    if forced:
        _absent_kernels.install()
    envs.environment_variables[_UE8M0] = _rounds_to_ue8m0
    # An import of deep_gemm before vLLM's own could not see the copy inside vLLM.
    _deep_gemm.reconsider()
