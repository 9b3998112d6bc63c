"""Quantises a wide weight into a layer."""

from typing import Literal, get_args

import torch
from torch import Tensor

from narrowgemm.nn._layers import layer_of
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.rounding import round_weight

Format = Literal["fp8-block", "fp8-channel", "nvfp4", "mxfp4", "mxfp8", "int4"]
FORMATS: tuple[Format, ...] = get_args(Format)


def largest_magnitude(name: str, weight: Tensor) -> float:
    """Return amax, and refuse a weight for which it is not finite."""
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device, as when offloaded; it has no values")
    amax = float(torch.stack(weight.aminmax()).abs().max())
    if not amax <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} holds NaN or an infinity; weights should be finite")
    return amax


def quantize_weight(
    weight: Tensor,
    format: Format,
    amax: float,
    bias: Tensor | None = None,
    group_size: int | None = None,
) -> QuantizedLinear:
    """Make a layer of `[N, K]` values. `amax`, their largest or more, sets NVFP4's global scale."""
    return layer_of(round_weight(weight, format, amax, group_size), bias)
