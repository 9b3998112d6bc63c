"""The linear layer of FP8 with a scale per channel or tensor."""

from typing import Any

import torch
from torch import Tensor

from narrowgemm._operand import Operand
from narrowgemm._operation import widen_e8m0
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import require


class Fp8ScaledLinear(QuantizedLinear):
    """FP8 weights with a scale per output channel or per tensor. Each token gets its own.

    Args:
        weight: `[N, K]`, `float8_e4m3fn`.
        weight_scale: float32 or `float8_e8m0fnu`; `[N, 1]` or a single element.
        bias: `[N]`.
        **options: `input_scale` and the others of `QuantizedLinear`.
    """

    def __init__(
        self, weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None, **options: Any
    ) -> None:
        require("weight", weight, torch.float8_e4m3fn, "N", "K")
        scale, format = widen_e8m0(weight_scale), "fp8-channel"
        if scale.numel() == 1:
            scale, format = scale.reshape(1, 1), "fp8-tensor"
        require("weight_scale", scale, torch.float32, len(weight) if scale.numel() > 1 else 1, 1)
        super().__init__(Operand(weight, scale, format), bias, **options)

    @property
    def weight_scale(self) -> Tensor:
        """`[N, 1]`, or `[1]`."""
        return self._write()["weight_scale"]
