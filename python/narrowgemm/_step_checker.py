"""Judges every element of a norm's or an activation's result against FP64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgemm._steps import Activation, RMSNorm

# Of FP32 arithmetic. A sigmoid multiplies its argument's error by up to 88 before it underflows.
_ARITHMETIC, _UNDERFLOW = 2.0**-14, 1e-30
_FP8_MAX = 448.0


def exact_step(x: Tensor, step: RMSNorm | Activation) -> Tensor:
    """The step's formula in FP64, with nothing rounded."""
    x = x.double()
    if isinstance(step, RMSNorm):
        weight = step.weight.to(x) + step.gemma
        return x / (x.square().mean(-1, keepdim=True) + step.eps).sqrt() * weight
    if step.name == "relu2":
        return x.clamp(min=0).square()
    half = x.shape[-1] // 2
    g, u = (x[..., ::2], x[..., 1::2]) if step.interleaved else (x[..., :half], x[..., half:])
    limit = step.limit or (7 if step.name == "gpt-oss" else math.inf)
    g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if step.name == "gpt-oss":
        return g * (step.alpha * g).sigmoid() * (u + 1)
    if step.name == "situ":
        u = u if step.linear_beta is None else step.linear_beta * (u / step.linear_beta).tanh()
        return step.beta * (g / step.beta).tanh() * g.sigmoid() * u
    if step.name == "geglu":
        return g / 2 * (-g / math.sqrt(2)).erfc() * u
    if step.name == "geglu-tanh":
        return g * (2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).sigmoid() * u
    return g * g.sigmoid() * u


@dataclass(frozen=True)
class StepReference:
    """An exact result, which is rounded to `dtype`. Its methods say what is wrong, if anything."""

    exact: Tensor
    dtype: torch.dtype

    def check_values(self, values: Tensor) -> str | None:
        """Judge a result that is not quantised."""
        return _first_fault("values", values, *self._range())

    def check_scales(self, scale: Tensor, width: int, pow2: bool = False) -> str | None:
        """Judge scales that were found, each for `width` elements of a row."""
        return _first_fault("scales", scale, *self.scale_range(width, pow2))

    def check_codes(self, codes: Tensor, least: Tensor, most: Tensor, width: int) -> str | None:
        """Judge codes whose scales lie between these two."""
        scales = [self._spread(each, width) for each in (least, most)]
        ends = torch.stack([value / scale for value in self._range() for scale in scales]).float()
        ends = ends.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).double()
        return _first_fault("codes", codes, ends.amin(0), ends.amax(0))

    def check_quantized(self, codes: Tensor, scale: Tensor, width: int) -> str | None:
        """Judge codes and the scales that were found for them."""
        return self.check_scales(scale, width) or self.check_codes(codes, scale, scale, width)

    def scale_range(self, width: int, pow2: bool = False) -> tuple[Tensor, Tensor]:
        """The least and the greatest that each scale may be."""
        low, high = (each.abs() for each in self._range())
        ends = []
        for magnitude in (torch.minimum(low, high), torch.maximum(low, high)):
            groups = max(1, -(-magnitude.shape[-1] // width))
            padded = torch.nn.functional.pad(magnitude, (0, groups * width - magnitude.shape[-1]))
            scale = (padded.unflatten(-1, (groups, width)).amax(-1) / _FP8_MAX).float().double()
            scale = scale.masked_fill(scale == 0, 1)
            ends.append(scale.log2().ceil().exp2() if pow2 else scale)
        return torch.minimum(*ends), torch.maximum(*ends)

    def _range(self) -> tuple[Tensor, Tensor]:
        slack = self.exact.abs() * _ARITHMETIC + _UNDERFLOW * (self.exact != 0)
        low, high = self.exact - slack, self.exact + slack
        return low.to(self.dtype).double(), high.to(self.dtype).double()

    def _spread(self, scale: Tensor, width: int) -> Tensor:
        return scale.to(self.exact).repeat_interleave(width, -1)[..., : self.exact.shape[-1]]


def _first_fault(name: str, actual: Tensor, least: Tensor, most: Tensor) -> str | None:
    actual = actual.to(least)
    wrong = (~((least <= actual) & (actual <= most))).nonzero()
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    wanted = f"from {least[at]:.9g} to {most[at]:.9g}"
    return (
        f"{len(wrong)} of {actual.numel()} {name} are wrong; at {at}, {actual[at]:.9g} for {wanted}"
    )
