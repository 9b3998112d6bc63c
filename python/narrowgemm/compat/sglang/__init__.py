"""SGLang's `gemm` group of kernels and its kernel registry, under their own names."""

from narrowgemm.compat.sglang._dense import dsv3_fused_a_gemm, dsv3_router_gemm, fp8_scaled_mm
from narrowgemm.compat.sglang._lora import (
    chunked_embedding_lora_a_forward,
    chunked_sgmv_lora_expand_forward,
    chunked_sgmv_lora_shrink_forward,
    embedding_lora_a_fwd,
    gate_up_lora_b_fwd,
    qkv_lora_b_fwd,
    sgemm_lora_a_fwd,
    sgemm_lora_b_fwd,
    step_a_q_fwd,
    step_a_v_fwd,
    step_b_q_fwd,
    step_b_v_fwd,
)
from narrowgemm.compat.sglang._lora_batch import LoRABatchInfo
from narrowgemm.compat.sglang._registry import (
    clear_cache,
    get_kernel,
    register_kernel,
    registry,
    select_kernel,
)
from narrowgemm.compat.sglang._spec import (
    CapabilityRequirement,
    FormatSignature,
    KernelBackend,
    KernelSpec,
    PlatformInfo,
)

__all__ = [
    "CapabilityRequirement",
    "FormatSignature",
    "KernelBackend",
    "KernelSpec",
    "LoRABatchInfo",
    "PlatformInfo",
    "chunked_embedding_lora_a_forward",
    "chunked_sgmv_lora_expand_forward",
    "chunked_sgmv_lora_shrink_forward",
    "clear_cache",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "embedding_lora_a_fwd",
    "fp8_scaled_mm",
    "gate_up_lora_b_fwd",
    "get_kernel",
    "qkv_lora_b_fwd",
    "register_kernel",
    "registry",
    "select_kernel",
    "sgemm_lora_a_fwd",
    "sgemm_lora_b_fwd",
    "step_a_q_fwd",
    "step_a_v_fwd",
    "step_b_q_fwd",
    "step_b_v_fwd",
]
