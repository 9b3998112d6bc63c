"""SGLang's `gemm` group of kernels and its kernel registry, under their own names."""

from narrowgemm.compat.sglang._dense import dsv3_fused_a_gemm, dsv3_router_gemm, fp8_scaled_mm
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
    "PlatformInfo",
    "clear_cache",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp8_scaled_mm",
    "get_kernel",
    "register_kernel",
    "registry",
    "select_kernel",
]
