"""Takes vLLM's LoRA layers, once it has wrapped a model's layers in them.

vLLM keeps its adapters' files, slots and shards.
"""

import functools
from typing import Any

from vllm import envs
from vllm.distributed.parallel_state import is_global_first_rank

from narrowgemm.integrations.backend import Summary, first_fault, first_reason
from narrowgemm.integrations.backend._adapters import lora_refusal
from narrowgemm.integrations.backend._summary import say

_LORA = "vllm.lora"
_HOOKS = {
    f"{_LORA}.layers.base_linear:BaseLinearLayerWithLoRA._apply_sync": ("x", "bias"),
    f"{_LORA}.layers.base_linear:BaseLinearLayerWithLoRA._apply_lora_to_output": ("x", "output"),
    f"{_LORA}.layers.base_linear:BaseLinearLayerWithLoRA.set_lora": ("index", "lora_a", "lora_b"),
    f"{_LORA}.layers.fused_moe:FusedMoEWithLoRA": ("_create_lora_b_weights", "_ep_check"),
    f"{_LORA}.layers.fused_moe:FusedMoE3DWithLoRA": (),
    f"{_LORA}.model_manager:LoRAModelManager": ("_create_lora_modules",),
    f"{_LORA}.ops.triton_ops.lora_kernel_metadata:LoRAKernelMeta": (
        "active_lora_ids",
        "lora_token_start_loc",
        "make",
        "no_lora_flag_cpu",
        "num_tokens_per_lora",
        "prepare_tensors",
        "token_indices_sorted_by_lora_ids",
    ),
    f"{_LORA}.utils": ("_all_lora_classes",),
}


def refusal(config: Any, experts: int = 1) -> str | None:
    """Why vLLM should keep the adapters, for a `VllmConfig` that has LoRA on."""
    lora = config.lora_config
    reason = lora_refusal(lora.max_loras, experts) or first_reason(
        (lora.fully_sharded_loras, "--fully-sharded-loras is set"),
        (getattr(envs, "VLLM_LORA_ENABLE_DUAL_STREAM", 0), "VLLM_LORA_ENABLE_DUAL_STREAM is set"),
        (lora.lora_dtype != config.model_config.dtype, "--lora-dtype is not the model's"),
        (lora.lora_dtype.itemsize != 2, f"the adapters are in {lora.lora_dtype}"),
    )
    if reason is None and (fault := first_fault(_HOOKS)):
        return f"vLLM's LoRA has changed: {fault}"
    return reason


@functools.cache
def install(engine: str, reason: str | None) -> None:
    """Take the LoRA layers of the models that load from now on, or say why not."""
    if reason is not None:
        say(f"{engine}: left the LoRA layers: {reason}", is_first_rank=is_global_first_rank())
        return
    from vllm.lora.model_manager import LoRAModelManager

    from narrowgemm.integrations.vllm._lora import _experts, _linear

    _experts.install()
    create = LoRAModelManager._create_lora_modules

    @functools.wraps(create)
    def create_and_take(manager: Any) -> None:
        create(manager)
        summary = Summary(engine)
        for layer in dict.fromkeys(manager.modules.values()):
            if isinstance(layer, _experts.Adapted):
                summary.note("LoRA expert", None)
            elif _linear.take(layer):
                summary.note("LoRA linear", None)
        if summary:
            summary.publish(is_first_rank=is_global_first_rank())

    LoRAModelManager._create_lora_modules = create_and_take
