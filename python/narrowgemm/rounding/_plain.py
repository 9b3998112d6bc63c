"""Rounds a weight by its format's plain rule, in the form that checkpoints hold."""

import torch
from torch import Tensor

from narrowgemm._operand import Operand
from narrowgemm._operand_quantize import quantize

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0


def round_plainly(
    weight: Tensor, format: str, amax: float, group_size: int | None = None
) -> Operand:
    """Take `[N, K]` values. `amax`, their largest or more, sets NVFP4's global scale."""
    weight = weight.float() if weight.dtype == torch.float64 else weight
    if format in ("fp8-block", "mxfp8"):
        return quantize(weight, format)
    if format == "fp8-channel":
        scale = fp8_scale(weight.abs().amax(dim=1, keepdim=True).float(), weight.dtype)
        return Operand((weight / scale).to(torch.float8_e4m3fn), scale, format)
    global_scale = global_scale_for(amax) if format == "nvfp4" else None
    return quantize(
        weight, format, global_scale=global_scale, scale_layout="linear", group_size=group_size
    )


def global_scale_for(amax: float) -> float:
    """Return the factor that brings a magnitude to NVFP4's largest."""
    return min(_E4M3_MAX * _E2M1_MAX / amax, torch.finfo(torch.float32).max) if amax else 1.0


def fp8_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """compressed-tensors keeps scales in the model's dtype, so they are rounded up to it."""
    # On CUDA, torch divides by a plain number through its reciprocal, which gives other bits.
    exact = amax / amax.new_tensor(_E4M3_MAX)
    scale = exact.to(dtype)
    scale = torch.where(scale < exact, scale.nextafter(scale.new_tensor(torch.inf)), scale)
    return torch.where(exact == 0, 1, scale.float())
