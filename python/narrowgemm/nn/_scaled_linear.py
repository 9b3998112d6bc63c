"""The linear layer of FP8 with a scale per channel or tensor."""

import torch
from torch import Tensor

from narrowgemm._linear import linear
from narrowgemm._operand import assemble
from narrowgemm._operation import widen_e8m0
from narrowgemm._quantize import dequantize_fp8
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import require, single


class Fp8ScaledLinear(QuantizedLinear):
    """FP8 weights with a scale per output channel or per tensor.

    Args:
        weight: `[N, K]`, `float8_e4m3fn`.
        weight_scale: float32 or `float8_e8m0fnu`; `[N, 1]` or a single element.
        bias: `[N]`.
        input_scale: One float32 element: a static scale for all activations. Without it, each
            token gets its own.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
    ) -> None:
        require("weight", weight, torch.float8_e4m3fn, "N", "K")
        super().__init__(weight.shape[0], weight.shape[1], bias)
        weight_scale = widen_e8m0(weight_scale)
        per_tensor = weight_scale.numel() == 1
        if not per_tensor:
            require("weight_scale", weight_scale, torch.float32, self.out_features, 1)
        self._hold(
            weight=weight,
            weight_scale=single("weight_scale", weight_scale) if per_tensor else weight_scale,
            input_scale=single("input_scale", input_scale),
        )

    def dequantize(self) -> Tensor:
        """Return the weight's values as a new `[N, K]` tensor of float32."""
        return dequantize_fp8(self.weight, self._row_scales(), "row")

    def _row_scales(self) -> Tensor:
        return self.weight_scale.expand(self.out_features, 1)

    def _multiply(self, x: Tensor) -> Tensor:
        w = assemble(("fp8-channel", None, (0, 0)), self.weight, self.weight_scale)
        return linear(x, w, bias=self.bias, input_scale=self.input_scale, out_dtype=x.dtype)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        scale = self.weight_scale if self.weight_scale.numel() == 1 else self.weight_scale[rows]
        weight = self.weight[rows, columns]
        return Fp8ScaledLinear(weight, scale, bias, input_scale=self.input_scale)
