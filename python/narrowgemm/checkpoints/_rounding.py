"""Rounds a wide weight under the scales stored beside it, as compressed-tensors does."""

import torch
from torch import Tensor

from narrowgemm._nibbles import nearest_e2m1, pack
from narrowgemm._nvfp4 import BLOCK as NVFP4_BLOCK

# Calibration may clip a weight, but not by this factor.
_MOST_CLIPPED = 8


def _quotients(
    name: str, weight: Tensor, scale: Tensor, block: tuple[int, int], largest: float
) -> Tensor:
    rows, columns = (
        torch.arange(size, device=weight.device) // step
        for size, step in zip(weight.shape, block, strict=True)
    )
    # The division keeps the stored types, whose rounding decides some codes.
    quotients = (weight / scale[rows][:, columns]).nan_to_num_(nan=0)
    if quotients.abs().max() > _MOST_CLIPPED * largest:
        raise ValueError(f"{name} is wide, and far larger than the scales beside it allow")
    return quotients.clamp_(-largest, largest)


def to_fp8(name: str, weight: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Return the codes of `[N, K]` values, with a scale for each block."""
    return _quotients(name, weight, scale, block, 448).to(torch.float8_e4m3fn)


def to_nvfp4(name: str, weight: Tensor, scale: Tensor) -> Tensor:
    """Return the packed codes of `[N, K]` values, with `[N, K / 16]` scales that multiply."""
    # E4M3 holds the scale of a block far below the rest as 0, and then any code will do.
    scale = torch.where(scale == 0, torch.inf, scale)
    return pack(nearest_e2m1(_quotients(name, weight, scale, (1, NVFP4_BLOCK), 6)))
