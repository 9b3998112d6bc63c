"""MXFP4 and INT4: values to codes and back, in torch, with scales in the linear layout.

These formats are for weights, which are quantised once. Every device gives the same bits.
"""

import torch
from torch import Tensor

MX_BLOCK = 32
SYMMETRIC_ZERO_POINT = 8

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NAN_SCALE = 255


def pack(nibbles: Tensor) -> Tensor:
    """Join uint8 codes in pairs, with the first in the low four bits."""
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(codes: Tensor) -> Tensor:
    """Undo `pack`."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def nearest_e2m1(values: Tensor) -> Tensor:
    """Return a uint8 code for each value. It saturates, and ties go to the even code."""
    magnitudes, codes = values.abs(), values.signbit().to(torch.uint8) * 8
    for below in range(len(_E2M1) - 1):
        midpoint = (_E2M1[below] + _E2M1[below + 1]) / 2
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes


def powers_of_two(exponents: Tensor) -> Tensor:
    """Return the float32 values of UE8M0 bytes."""
    return exponents.view(torch.float8_e8m0fnu).float()


def _groups(values: Tensor, size: int) -> Tensor:
    return torch.unflatten(values, -1, (values.shape[-1] // size, size))


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return packed codes and UE8M0 scales.

    A block's largest magnitude lands in [3.5, 7). That loses less than never clipping it to 6.
    """
    blocks = _groups(x.detach().contiguous().float(), MX_BLOCK)
    amax = blocks.abs().amax(-1)
    exponents = ((amax.view(torch.int32) + (1 << 21) >> 23) - 2).clamp_(0, 252)
    scale = torch.where(amax.isfinite(), exponents, _NAN_SCALE).to(torch.uint8)
    codes = nearest_e2m1(blocks * powers_of_two((254 - exponents).to(torch.uint8)).unsqueeze(-1))
    return pack(codes.flatten(-2)), scale


def dequantize_mxfp4(codes: Tensor, scale: Tensor) -> Tensor:
    """Return float32 values."""
    nibbles = _groups(unpack(codes), MX_BLOCK)
    # Twice the magnitude: a code is its own below 4, and from there has one bit of mantissa.
    size = nibbles & 7
    doubled = torch.where(size < 4, size, (2 + (size & 1)) << (size >> 1) - 1)
    values = doubled * torch.where(nibbles < 8, 0.5, -0.5).float()
    return values.mul_(powers_of_two(scale).unsqueeze(-1)).flatten(-2)


def quantize_int4(
    x: Tensor, group_size: int, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return packed codes, scales and any zero points. No value moves by more than half a step."""
    groups = _groups(x.detach().contiguous().float(), group_size)
    low, high = groups.amin(-1).clamp_(max=0).double(), groups.amax(-1).clamp_(min=0).double()
    span = 2 * torch.maximum(-low, high) if symmetric else high - low
    # On CUDA, torch divides by a plain number through its reciprocal, which gives other bits.
    exact = (span / torch.full_like(span, 15)).float()
    scale = exact.to(torch.float16 if x.dtype == torch.float16 else torch.bfloat16)
    scale = (scale.view(torch.int16) + (scale < exact)).view(scale.dtype)  # Rounds it up.
    scale = scale.masked_fill(exact == 0, 1).masked_fill(~exact.isfinite(), torch.nan)

    zero_point = None if symmetric else (-low / scale).nan_to_num_().round_()
    steps = (groups / scale.unsqueeze(-1)).nan_to_num_().round_()
    steps += SYMMETRIC_ZERO_POINT if zero_point is None else zero_point.unsqueeze(-1)
    codes = pack(steps.clamp_(0, 15).to(torch.uint8).flatten(-2))
    return codes, scale, None if zero_point is None else zero_point.to(torch.uint8)


def dequantize_int4(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, group_size: int
) -> Tensor:
    """Return float32 values, which are exact under 16-bit scales."""
    values = _groups(unpack(codes), group_size).float()
    values -= SYMMETRIC_ZERO_POINT if zero_point is None else (zero_point & 15).unsqueeze(-1)
    return (values * scale.unsqueeze(-1)).flatten(-2)
