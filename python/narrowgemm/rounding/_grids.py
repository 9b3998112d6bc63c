"""The values and the scales that each format can hold.

A weight becomes a value of its format's grid, times the step of its group. Each function is an
elementwise IEEE operation, so no result depends on the device, on threads or on a chunk's size.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from narrowgemm._nibbles import SYMMETRIC_ZERO_POINT, powers_of_two
from narrowgemm._operand import Operand

_EXPONENT_BITS, _BITS_OF_ONE = 0x7F800000, 0x3F800000
_E2M1_MAX, _E4M3_MAX = 6.0, 448.0
_LARGEST_E4M3_CODE = 0x7E


class Grid(ABC):
    """A 4-bit format, whose groups along K each have a scale."""

    reach = math.inf
    """The largest quotient that the search without data may clip."""

    def __init__(self, plain: Operand) -> None:
        self.group = plain.shape[-1] // plain.scale.shape[-1]
        self._dtype = plain.scale.dtype

    @abstractmethod
    def nearest(self, quotients: Tensor) -> Tensor:
        """Round to the grid's values, ties to even."""

    @abstractmethod
    def nibbles(self, values: Tensor) -> Tensor:
        """Return the codes of the grid's values."""

    @abstractmethod
    def fit(self, largest: Tensor) -> Tensor:
        """Return steps above 0 that put these magnitudes at about the grid's end."""

    @abstractmethod
    def near(self, steps: Tensor) -> list[Tensor]:
        """Return the other steps that are worth a try."""

    def steps(self, scale: Tensor) -> Tensor:
        """Decode stored scales."""
        return scale.float()

    def scale(self, steps: Tensor) -> Tensor:
        """Encode steps, which is exact."""
        return steps.to(self._dtype)


class _E2m1(Grid):
    def nearest(self, quotients: Tensor) -> Tensor:
        # The sum's last place is the grid's step in that binade.
        binades = (quotients.view(torch.int32) & _EXPONENT_BITS).clamp_min_(_BITS_OF_ONE)
        powers, shift = binades.view(torch.float32), 3 * 2**21
        values = quotients.add(powers, alpha=shift).sub_(powers, alpha=shift)
        return values.clamp_(-_E2M1_MAX, _E2M1_MAX)

    def nibbles(self, values: Tensor) -> Tensor:
        # The codes rise with the magnitude along three lines.
        sizes = values.abs()
        codes = (sizes * 2).minimum(sizes + 2).minimum(sizes * 0.5 + 4).byte()
        return codes | values.signbit().byte() << 3


class _Nvfp4(_E2m1):
    """Its steps apply to weights that the global scale has multiplied."""

    # Clipping then moves a value no further than rounding can.
    reach = 7.0
    # In E4M3 codes, eight to a doubling. They put a group's largest near 4 or 6.
    _OFFSETS = (-1, 1, -2, 2, 3, 4, 5, 6)

    def fit(self, largest: Tensor) -> Tensor:
        return (largest * (1 / _E2M1_MAX)).clamp_(2**-9, _E4M3_MAX).to(torch.float8_e4m3fn).float()

    def near(self, steps: Tensor) -> list[Tensor]:
        codes = steps.to(torch.float8_e4m3fn).view(torch.uint8).short()
        return [self.steps((codes + x).clamp_(1, _LARGEST_E4M3_CODE).byte()) for x in self._OFFSETS]

    def steps(self, scale: Tensor) -> Tensor:
        return scale.view(torch.float8_e4m3fn).float()

    def scale(self, steps: Tensor) -> Tensor:
        return steps.to(torch.float8_e4m3fn).view(self._dtype)


class _Mxfp4(_E2m1):
    # Under these, each value of the grid is a normal float32.
    _LEAST, _MOST = 2.0**-125, 2.0**125

    def fit(self, largest: Tensor) -> Tensor:
        powers = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        return (powers * 0.25).clamp_(self._LEAST, self._MOST)

    def near(self, steps: Tensor) -> list[Tensor]:
        return [(steps * factor).clamp_(self._LEAST, self._MOST) for factor in (0.5, 2)]

    def steps(self, scale: Tensor) -> Tensor:
        return powers_of_two(scale)

    def scale(self, steps: Tensor) -> Tensor:
        return (steps.view(torch.int32) >> 23).byte().view(self._dtype)


class _Int4(Grid):
    """Symmetric, from -8 to 7."""

    _FACTORS = (0.96, 1.04, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)

    def nearest(self, quotients: Tensor) -> Tensor:
        return quotients.round().clamp_(-8, 7)

    def nibbles(self, values: Tensor) -> Tensor:
        return (values + SYMMETRIC_ZERO_POINT).byte()

    def fit(self, largest: Tensor) -> Tensor:
        return self._held(largest * (1 / 7.5))

    def near(self, steps: Tensor) -> list[Tensor]:
        return [self._held(steps * factor) for factor in self._FACTORS]

    def _held(self, steps: Tensor) -> Tensor:
        limits = torch.finfo(self._dtype)
        return steps.clamp_(limits.tiny, limits.max).to(self._dtype).float()


_GRIDS: dict[str, type[Grid]] = {"nvfp4": _Nvfp4, "mxfp4": _Mxfp4, "int4": _Int4}


def grid_of(plain: Operand) -> Grid | None:
    """Return the grid of a 4-bit weight. FP8 has none, and keeps its plain scales."""
    return _GRIDS[plain.format](plain) if plain.format in _GRIDS else None


def nearest_e4m3(quotients: Tensor) -> Tensor:
    """Round to FP8's values."""
    return quotients.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).float()
