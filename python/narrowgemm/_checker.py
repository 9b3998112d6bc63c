"""What a right product is: an FP64 reference, and a bound on the error of every element.

Only torch is used here, so that the reference shares no code with the kernels that it judges.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The error that a sum may have, as a share of the sum of its terms' magnitudes. FP8 tensor cores
# truncate their sums to about 14 bits; everything else adds in FP32.
FP8_TENSOR_CORES = 2.0**-11
FP32_SUMS = 2.0**-18

# On Gaussian data with BF16 output, the most that `Verdict.norm_ratio` may be.
MAX_NORM_RATIO = 1.05

# Adding the bias and then the addend rounds to FP32 twice, however small the product is.
_EPILOGUE_ERROR = 2.0**-23


def fast_sum_error(k: int) -> float:
    """Return the bound under fast accumulation, for `k` terms of random signs.

    Each step truncates the running sum, so the error grows as k^1.5, and the magnitudes as k.
    """
    return FP8_TENSOR_CORES * math.sqrt(max(k / 128, 1))


def decode_blocks(
    codes: Tensor,
    scale: Tensor,
    block: tuple[int, int] = (1, 128),
    offset: tuple[int, int] = (0, 0),
) -> Tensor:
    """Return the FP64 values of `codes` [..., rows, columns], which have a scale per `block`.

    `scale` is floating point, UE8M0 bytes, or int32 words of four. `offset` is where the codes
    start within their first block.
    """
    if scale.dtype == torch.int32:
        shifts = torch.arange(0, 32, 8, device=scale.device)
        scale = _ue8m0(((scale.unsqueeze(-1) >> shifts) & 255).flatten(-2))
    elif scale.dtype == torch.uint8:
        scale = _ue8m0(scale)
    rows, columns = (
        (torch.arange(size, device=codes.device) + start) // step
        for size, start, step in zip(codes.shape[-2:], offset, block, strict=True)
    )
    return codes.double() * scale.double().index_select(-2, rows).index_select(-1, columns)


def decode_nvfp4(codes: Tensor, scale: Tensor) -> Tensor:
    """Return the FP64 values of packed `codes` [..., rows, K / 2] under their linear scales."""
    scales = (scale.view(torch.uint8) & 127).view(torch.float8_e4m3fn).double()
    return _e2m1(codes) * scales.repeat_interleave(16, -1)


def decode_mxfp4(codes: Tensor, scale: Tensor) -> Tensor:
    """Likewise, under UE8M0 bytes."""
    return _e2m1(codes) * _ue8m0(scale).repeat_interleave(32, -1)


def decode_int4(codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """Likewise, under a scale and any zero point for each of a row's equal groups."""
    groups = torch.unflatten(_nibbles(codes).double(), -1, (scale.shape[-1], -1))
    groups -= 8 if zero_point is None else zero_point.double().unsqueeze(-1)
    return (groups * scale.double().unsqueeze(-1)).flatten(-2)


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()


def _e2m1(codes: Tensor) -> Tensor:
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    table = torch.tensor(magnitudes, dtype=torch.float64, device=codes.device)
    return torch.cat([table, -table])[_nibbles(codes)]


def _ue8m0(exponents: Tensor) -> Tensor:
    return torch.where(exponents == 255, math.nan, _power_of_two(exponents.long() - 127))


@dataclass(frozen=True)
class Verdict:
    """How an output compares with its reference."""

    wrong: int
    """The number of elements outside their bound."""
    first: tuple[int, ...] | None
    """The first of them: (row, column), after the group if there are groups."""
    worst: float
    """The largest error, as a fraction of its element's bound."""
    norm_ratio: float
    """The norm of the error over that of merely rounding the reference."""
    message: str

    @property
    def passed(self) -> bool:
        """Whether every element is within its bound."""
        return self.wrong == 0

    def __str__(self) -> str:
        """Return the verdict in one line."""
        return self.message


class Reference:
    """`alpha * x @ w.mT + bias + addend` in FP64, on the operands' device.

    `x` is [..., M, K] and `w` is [..., N, K], with every scale already applied. Leading dimensions
    are groups.
    """

    def __init__(
        self,
        x: Tensor,
        w: Tensor,
        *,
        alpha: float = 1.0,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> None:
        """Compute the product, and the magnitudes that its bounds depend on."""
        x, w = x.double(), w.double()
        self.value = alpha * (x @ w.mT)
        self._summed = abs(alpha) * (x.abs() @ w.abs().mT)
        self._added = torch.zeros_like(self.value)
        for term in (bias, addend):
            if term is not None:
                self.value += term.double()
                self._added += term.double().abs()

    def error_fractions(self, out: Tensor, sum_error: float) -> Tensor:
        """Return each element's error over its bound, so that above 1 is wrong.

        The bound is half an ulp of `out`'s type plus `sum_error` times the sum of the terms'
        magnitudes. NaN is right exactly where the reference has it. `out` may stack several
        outputs in further leading dimensions. This does not synchronise.
        """
        if out.shape[-self.value.ndim :] != self.value.shape:
            raise ValueError(
                f"out has shape {list(out.shape)}; it should end in {list(self.value.shape)}"
            )
        info = torch.finfo(out.dtype)
        slack = sum_error * self._summed + _EPILOGUE_ERROR * self._added
        slack = slack.nan_to_num(nan=0.0, posinf=0.0)
        # The sum before rounding may lie in a higher binade than the reference does.
        reach = (self.value.abs().nan_to_num() + slack).clamp(info.tiny, info.max)
        half_ulp = _power_of_two(torch.frexp(reach).exponent - 1) * (info.eps / 2)
        # Rounding treats infinity as the power of two after the largest number, and so do we.
        limit = 2.0 ** math.frexp(info.max)[1]
        error = (out.double().clamp(-limit, limit) - self.value.clamp(-limit, limit)).abs_()
        fractions = error.div_(slack + half_ulp).nan_to_num_(nan=math.inf, posinf=math.inf)
        return fractions.masked_fill_(out.isnan() & self.value.isnan(), 0.0)

    def norm_ratios(self, out: Tensor) -> Tensor:
        """Return the error's norm over that of rounding the reference, for each stacked output."""
        dims = tuple(range(-self.value.ndim, 0))
        error = (out.double() - self.value).square().sum(dims)
        rounding = (self.value.to(out.dtype).double() - self.value).square().sum()
        return torch.where(error == rounding, 1.0, (error / rounding).sqrt())

    def check(self, out: Tensor, sum_error: float) -> Verdict:
        """Judge every element of one output. `sum_error` is `FP8_TENSOR_CORES` or `FP32_SUMS`."""
        if out.shape != self.value.shape:
            raise ValueError(
                f"out has shape {list(out.shape)}; it should be {list(self.value.shape)}"
            )
        if out.numel() == 0:
            return Verdict(0, None, 0.0, 1.0, "no elements")
        fractions = self.error_fractions(out, sum_error)
        worst, norm_ratio = float(fractions.max()), float(self.norm_ratios(out))
        if worst <= 1:
            message = f"right; the worst error is {worst:.2f} of its bound"
            return Verdict(0, None, worst, norm_ratio, message)

        wrong = (fractions > 1).nonzero()
        first = tuple(wrong[0].tolist())
        low, high = wrong.amin(0).tolist(), wrong.amax(0).tolist()
        group = "".join(f"group {index}, " for index in first[:-2])
        message = (
            f"{len(wrong)} of {out.numel()} elements are wrong, within rows {low[-2]}..{high[-2]}"
            f" and columns {low[-1]}..{high[-1]}; first at {group}row {first[-2]}, column"
            f" {first[-1]}: {float(out[first]):.8g} for {float(self.value[first]):.8g};"
            f" the worst error is {worst:.3g} times its bound"
        )
        return Verdict(len(wrong), first, worst, norm_ratio, message)


def _power_of_two(exponents: Tensor) -> Tensor:
    """Build the FP64 numbers from their bits, because `pow` is not exact on every device."""
    return ((exponents.long() + 1023) << 52).view(torch.float64)
