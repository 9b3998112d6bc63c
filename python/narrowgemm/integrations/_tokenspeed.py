"""Registers the block FP8 product with tokenspeed."""

import functools
import importlib
from typing import Any

from narrowgemm.integrations import _environment

# `mm` picks the quantiser of its activations by the kernel's name, so we must have this one.
_KERNEL = "deep_gemm_mm_fp8_blockscale"


def attach(gemm_operations: object) -> None:
    """Replace the built-in kernel, which `tokenspeed_kernel.ops.gemm` has registered by now.

    Its traits and priority stay, so tokenspeed sends us the calls that it sent DeepGEMM.
    """
    from narrowgemm.compat.tokenspeed import deep_gemm_mm_fp8_blockscale
    from narrowgemm.integrations import _report, _routing

    registry = importlib.import_module("tokenspeed_kernel.registry").KernelRegistry.get()
    spec, original = registry.get_by_name(_KERNEL), registry.get_impl(_KERNEL)
    if spec is None:
        _report.logger().warning("tokenspeed: took over nothing, as this card has no %s", _KERNEL)
        return
    if original.__module__ == __name__:
        return
    around = _routing.hook(_KERNEL, deep_gemm_mm_fp8_blockscale)

    @functools.wraps(original, assigned=("__name__", "__doc__"))
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    registry.register(spec, kernel)
    _report.logger().info("tokenspeed: took over %s", _KERNEL)


def register() -> None:
    """The entry point in the group `tokenspeed_kernel.plugins`."""
    if _environment.is_active():
        attach(importlib.import_module("tokenspeed_kernel.ops.gemm"))
