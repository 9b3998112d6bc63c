"""vLLM's own reasons to keep a layer: its user's choices, and features that need its kernels."""

import os
from typing import Any

from vllm.model_executor import utils
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from narrowgemm.integrations.backend import Experts, Linear, first_reason, untimed
from narrowgemm.integrations.vllm import _lora

# Variables that steer vLLM's choice of kernel, and how the kinds that they concern begin or end.
_CHOOSING_VARIABLES: dict[str, str | tuple[str, ...]] = {
    "VLLM_DISABLED_KERNELS": "linear",
    "VLLM_USE_DEEP_GEMM": "fp8-block",
    "VLLM_MOE_USE_DEEP_GEMM": "fp8-block expert",
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "fp8-block linear",
    "VLLM_TEST_FORCE_FP8_MARLIN": "fp8",
    "VLLM_MARLIN_INPUT_DTYPE": ("nvfp4", "mxfp4", "int4"),
}
# The models of `vllm.models` bring kernels of their own. These reach weights only through methods.
_PLAIN_MODELS = {"common", "deepseek_v32", "minicpm5_moe", "nemotron_h", "qwen3_5"}
# So do these, for their linear layers or their experts, as far as the CPU can show.
_PLAIN_LINEAR, _PLAIN_EXPERTS = {"deepseek_v4"}, {"deepseek_v4", "deepseek_v41", "kimi_k3"}


def of_model(model: Any, config: Any, *, is_linear: bool) -> str | None:
    """A reason that holds for all linear layers, or for all expert layers."""
    homes = {each.__module__ for module in model.modules() for each in type(module).__mro__}
    packages = {home.split(".")[2] for home in homes if home.startswith("vllm.models.")}
    is_repacked = getattr(utils, "is_weights_pre_processed", bool)()
    own = packages - _PLAIN_MODELS
    return first_reason(
        (
            own - (_PLAIN_LINEAR if is_linear else _PLAIN_EXPERTS),
            "this model's own kernels read the weights",
        ),
        (getattr(config.kernel_config, "monokernel", False), "the specialised decode reads them"),
        (is_repacked, "the weights come already repacked for vLLM's kernels"),
    ) or untimed(own, "ours beside this model's own kernels")


def of_kind(kind: str) -> str | None:
    """A variable by which the user has chosen among vLLM's kernels for such layers."""
    return first_reason(
        *(
            (
                os.environ.get(name) and (kind.startswith(part) or kind.endswith(part)),
                f"{name} is set",
            )
            for name, part in _CHOOSING_VARIABLES.items()
        )
    )


def of_layer(layer: Any, description: Linear | Experts, config: Any) -> str | None:
    """A reason in the layer, or in `config`, which is the `VllmConfig`."""
    if isinstance(description, Linear):
        return _of_linear(layer, description, config)
    return _of_experts(layer, description, config)


def _of_linear(layer: Any, description: Linear, config: Any) -> str | None:
    backend = config.kernel_config.linear_backend
    is_read = getattr(layer, "is_bmm", False) or getattr(layer, "_retain_weight_for_gather", False)
    # MLA recovers these weights by multiplying the identity, which a static scale would round.
    is_absorbed = layer.prefix.endswith("kv_b_proj") and description.weights.global_scale is None
    return first_reason(
        (backend != "auto", f"--linear-backend is {backend}"),
        (
            getattr(config.kernel_config, "linear_backend_per_quant", None),
            "linear_backend_per_quant is set",
        ),
        (
            is_read or (is_absorbed and description.activations == "static"),
            "the model reads these weights itself",
        ),
    )


def _of_experts(layer: Any, description: Experts, config: Any) -> str | None:
    moe = layer.moe_config
    with_lora = moe.is_lora_enabled and _lora.refusal(config, moe.num_local_experts)
    is_exchanged = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel
    is_altered = type(layer).forward_modular is not RoutedExperts.forward_modular
    return first_reason(
        (moe.moe_backend != "auto", f"--moe-backend is {moe.moe_backend}"),
        (
            description.down.packing and getattr(config.model_config, "quantization_config", None),
            "--quantization-config is set",
        ),
        (with_lora, f"LoRA adapts them: {with_lora}"),
        (moe.moe_parallel_config.enable_eplb, "EPLB moves the experts"),
        (is_exchanged or config.parallel_config.enable_elastic_ep, "the ranks exchange tokens"),
        (is_altered or getattr(moe, "qat_activation_key", None), "the model alters the experts"),
        (getattr(moe, "use_deferred_moe_finalize", False), "the model sums their results itself"),
    )
