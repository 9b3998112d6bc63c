"""Static scales for activations, from the largest that calibration saw."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm.nn import _wide
from narrowgemm.rounding._plain import fp8_scale, global_scale_for


def check_static(format: str, layers: Mapping[str, Module], engines: Collection[str]) -> None:
    """Refuse static scales that a format cannot hold, or that these engines cannot read."""
    if format not in ("fp8-channel", "nvfp4"):
        raise ValueError(f"static activation scales need fp8-channel or nvfp4, not {format}")
    experts = [name for name, layer in layers.items() if not _wide.is_linear(layer)]
    if format == "fp8-channel" and experts and engines:
        raise ValueError(
            f"vLLM and SGLang refuse static activation scales for experts in {format}, as in "
            f"{_wide.some(experts)}; leave those readers out, or keep dynamic scales"
        )


def static_scale(format: str, amax: float, weight: Tensor) -> dict[str, Any]:
    """Return a layer's options for inputs up to this magnitude."""
    if format == "nvfp4":
        return {"input_scale": weight.new_tensor([global_scale_for(amax)], dtype=torch.float32)}
    return {"input_scale": fp8_scale(weight.new_tensor([amax], dtype=torch.float32), weight.dtype)}
