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
    for name in (DEEP_GEMM, FLASHINFER, ANGELSLIM, SGLANG, TRTLLM, TRITON):
        package = name.partition(".")[0]
        if load(name):
            found[package] = getattr(load(package), "__version__", "unknown")
        else:
            found[package] = f"absent ({_attempt(name)})"
    if load(SGLANG) and not load(SGLANG_V2):
        found["sglang's triton_v2"] = f"absent ({_attempt(SGLANG_V2)})"
    return found
