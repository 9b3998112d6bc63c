"""A layer's wide and rounded weights, as calibration holds them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from narrowgemm._operand import Operand

Weights = Callable[[int | None, bool], Tensor]
"""Gives a wide `[N, K]` weight, from any expert and whether it is that one's down projection."""


@dataclass
class Rounded:
    """What has become of a linear layer, or of a layer's experts."""

    operands: dict[tuple[int | None, str], Operand] = field(default_factory=dict)
    """On the CPU, by expert and part. A linear layer's is at `(None, "")`."""
    input_amaxes: dict[bool, float] = field(default_factory=dict)
    """By whether the inputs were those of experts' down projections."""

    def observe(self, name: str, x: Tensor, is_down: bool = False) -> None:
        """Note an input."""
        amax = float(torch.stack(x.aminmax()).abs().max()) if x.numel() else 0.0
        if not amax < torch.inf:
            raise ValueError(f"in calibration, the input of {name} holds NaN or an infinity")
        self.input_amaxes[is_down] = max(self.input_amaxes.get(is_down, 0.0), amax)

    def values(self, expert: int | None, parts: tuple[str, ...], device: torch.device) -> Tensor:
        """Decode some parts, one below the other."""
        return torch.cat([self.operands[expert, part].to(device).dequantize() for part in parts])


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer on its weight's device. Most CPUs are many times slower in 16 bits."""
    wide = x.to(weight.device, torch.float32 if weight.is_cpu else x.dtype)
    out = torch.nn.functional.linear(wide, weight.to(wide), None if bias is None else bias.to(wide))
    return out.to(x.dtype)
