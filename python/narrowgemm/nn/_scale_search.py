"""Quantises weights to NVFP4, with the scale of least squared error for each block.

Each step is an elementwise IEEE operation, so no result depends on threads or on a chunk's size.
"""

import torch
from torch import Tensor

from narrowgemm._nvfp4 import BLOCK, quantize_nvfp4

# In E4M3 codes from the plain scale, eight to a doubling. They put a block's largest near 4 or 6.
_OFFSETS = (-1, 1, -2, 2, 3, 4, 5, 6)
_LARGEST_SCALE_CODE = 0x7E
# Clipping then moves a value no further than rounding can, by which `eval` knows an original.
_LARGEST_QUOTIENT = 7
# A CPU gains from its cache, and a GPU from fewer launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23
_EXPONENT_BITS, _BITS_OF_ONE = 0x7F800000, 0x3F800000


def quantize_searching(weight: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and the linear scales of finite `[N, K]` values, as `quantize_nvfp4` does.

    A block keeps that function's bytes unless another scale gives it a smaller error.
    """
    weight = weight.detach()
    codes, scale = quantize_nvfp4(weight, global_scale, layout="linear")
    if weight.numel():
        rows = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // weight.shape[1])
        for start in range(0, len(weight), rows):
            some = slice(start, start + rows)
            _improve(weight[some], global_scale, codes[some], scale[some])
    return codes, scale


def _improve(weight: Tensor, global_scale: Tensor, codes: Tensor, scale: Tensor) -> None:
    # With a block in each column, every operation runs along contiguous memory.
    values = weight.reshape(-1, BLOCK).T.contiguous().float()
    sizes = values.abs().mul_(global_scale)
    largest, plain = sizes.amax(0), scale.view(-1)
    # The margin exceeds float32's error in these sums, so a tie never passes for a gain. Under a
    # scale of 0 the sum is NaN, which nothing beats.
    step = _decode(plain)
    best, least = plain, _error(sizes, step) * (1 - 2**-12) - step * step * 2**-20
    for offset in _OFFSETS:
        candidate = (plain.short() + offset).clamp_(1, _LARGEST_SCALE_CODE).byte()
        step = _decode(candidate)
        error = _error(sizes, step)
        wins = (error < least) & (largest <= step * _LARGEST_QUOTIENT)
        best, least = torch.where(wins, candidate, best), torch.where(wins, error, least)

    nearest = _nearest(sizes / _decode(best).clamp_min_(2**-9))
    # E2M1's codes rise with the magnitude along three lines.
    nibbles = (nearest * 2).minimum(nearest + 2).minimum(nearest * 0.5 + 4).byte()
    nibbles |= values.signbit().byte() << 3
    packed, blocks = (nibbles[0::2] | nibbles[1::2] << 4).T, codes.view(-1, BLOCK // 2)
    blocks.copy_(torch.where((best != plain)[:, None], packed, blocks))
    plain.copy_(best)


def _decode(scale: Tensor) -> Tensor:
    return scale.view(torch.float8_e4m3fn).float()


def _nearest(quotients: Tensor) -> Tensor:
    """Round magnitudes to E2M1, ties to even, by adding a number whose last place is its step."""
    binades = (quotients.view(torch.int32) & _EXPONENT_BITS).clamp_min_(_BITS_OF_ONE)
    powers = binades.view(torch.float32)
    return quotients.add(powers, alpha=2**22).sub_(powers, alpha=2**22).clamp_max_(6)


def _error(sizes: Tensor, step: Tensor) -> Tensor:
    quotients = sizes / step
    squares = _nearest(quotients).sub_(quotients).square_()
    while len(squares) > 1:  # The order of torch's own sum varies with the device.
        half = len(squares) // 2
        squares = squares[:half].add_(squares[half:])
    return squares[0] * (step * step)
