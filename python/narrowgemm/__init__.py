"""Low-precision matrix products for LLM inference, on CUDA and the CPU."""

from typing import Any

from narrowgemm import _library, nn
from narrowgemm._errors import InvalidArgumentError, LaunchError, UnsupportedError
from narrowgemm._experts import fp8_experts, fp8_grouped_gemm
from narrowgemm._explain import Candidate, Explanation, explain
from narrowgemm._fused import activate, rms_norm
from narrowgemm._gemm import fp8_block_gemm, fp8_scaled_gemm, gemm
from narrowgemm._linear import linear
from narrowgemm._log import PerformanceWarning
from narrowgemm._lora import LoraPlan
from narrowgemm._lora_pool import ExpertLoraPool, LoraPool
from narrowgemm._matmul import matmul
from narrowgemm._mlp import mlp
from narrowgemm._moe import moe
from narrowgemm._nvfp4 import convert_nvfp4_scales, dequantize_nvfp4, nvfp4_gemm, quantize_nvfp4
from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import quantize
from narrowgemm._options import Options
from narrowgemm._quantize import dequantize_fp8, quantize_fp8
from narrowgemm._registry import DeviceInfo, KernelInfo, cuda_architectures, device_info, kernels
from narrowgemm._route import route
from narrowgemm._settings import Settings, configure, settings
from narrowgemm._steps import Activation, RMSNorm
from narrowgemm.conversion._in_place import quantize_
from narrowgemm.integrations.transformers import Adapters, from_pretrained

__version__: str = _library.core.ng_version().decode()

__all__ = [
    "Activation",
    "Adapters",
    "Candidate",
    "DeviceInfo",
    "ExpertLoraPool",
    "Explanation",
    "InvalidArgumentError",
    "KernelInfo",
    "LaunchError",
    "LoraPlan",
    "LoraPool",
    "Operand",
    "Options",
    "PerformanceWarning",
    "RMSNorm",
    "Settings",
    "UnsupportedError",
    "activate",
    "configure",
    "convert_nvfp4_scales",
    "cuda_architectures",
    "dequantize_fp8",
    "dequantize_nvfp4",
    "device_info",
    "explain",
    "fp8_block_gemm",
    "fp8_experts",
    "fp8_grouped_gemm",
    "fp8_scaled_gemm",
    "from_pretrained",
    "gemm",
    "kernels",
    "linear",
    "matmul",
    "mlp",
    "moe",
    "nn",
    "nvfp4_gemm",
    "quantize",
    "quantize_",
    "quantize_fp8",
    "quantize_nvfp4",
    "rms_norm",
    "route",
    "settings",
]


def __getattr__(name: str) -> Any:
    # Importing narrowgemm neither imports transformers nor registers anything with it.
    if name == "NarrowGemmConfig":
        from narrowgemm.integrations.transformers._quantizer import NarrowGemmConfig

        return NarrowGemmConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
