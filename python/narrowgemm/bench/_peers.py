"""Other libraries, which are raced where they can be imported and are never required."""

import functools
import importlib
from types import ModuleType

from narrowgemm.bench._harness import summarise

DEEP_GEMM = "deep_gemm"
FLASHINFER = "flashinfer.gemm"
ANGELSLIM = "angelslim.compressor.diffusion.kernels.python.quantizers.fp8_per_block"
SGLANG = "sglang.kernels.ops.lora.dense"
SGLANG_V2 = "sglang.srt.lora.dense.runner"
SGLANG_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils"
HPC_OPS = "hpc"
TRITON = "triton"
TRTLLM = "trtllm_dsv3"


@functools.cache
def _attempt(name: str) -> ModuleType | str:
    try:
        module = importlib.import_module(name)
    except Exception as error:  # A peer built for another torch or CUDA fails in many ways.
        return summarise(error)
    if module.__name__.startswith("narrowgemm"):
        return "narrowgemm stands in for it"
    return module


def load(name: str) -> ModuleType | None:
    """Return a peer's module, if it imports."""
    module = _attempt(name)
    return None if isinstance(module, str) else module


def versions() -> dict[str, str]:
    """Return each peer's version, or why it is absent."""
    found = {}
    for name in (DEEP_GEMM, FLASHINFER, ANGELSLIM, SGLANG, HPC_OPS, TRTLLM, TRITON):
        package = name.partition(".")[0]
        if load(name):
            found[package] = getattr(load(package), "__version__", "unknown")
        else:
            found[package] = f"absent ({_attempt(name)})"
    for part, name in (("triton_v2", SGLANG_V2), ("expert layer", SGLANG_MOE)):
        if load(SGLANG) and not load(name):
            found[f"sglang's {part}"] = f"absent ({_attempt(name)})"
    return found
