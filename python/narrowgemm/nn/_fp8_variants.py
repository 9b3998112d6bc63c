"""The FP8 layers of checkpoints that treat their activations in another way."""

import torch
from torch import Tensor

from narrowgemm._quantize import dequantize_fp8
from narrowgemm.nn._block_linear import Fp8BlockLinear, regrid
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear


def _wide_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


class WeightOnlyBlockLinear(Fp8BlockLinear):
    """Leaves activations wide. The FP8 GEMMs cannot, so each call decodes the weight."""

    def _multiply(self, x: Tensor) -> Tensor:
        width = self.offset[1] or self.block_size[1]
        scale = regrid(self._row_scales(), 1, self.in_features, self._grid(1), (width, 0))
        weight = dequantize_fp8(self.weight, scale, "group", block_size=width, out_dtype=x.dtype)
        return _wide_product(x, weight, self.bias)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        part = super()._cut(rows, columns, bias)
        assert isinstance(part, Fp8BlockLinear)
        return WeightOnlyBlockLinear(
            part.weight, part.weight_scale_inv, bias, block_size=part.block_size, offset=part.offset
        )


class WeightOnlyScaledLinear(Fp8ScaledLinear):
    """As `WeightOnlyBlockLinear`, with a scale per channel or tensor."""

    def _multiply(self, x: Tensor) -> Tensor:
        weight = dequantize_fp8(self.weight, self._row_scales(), "row", out_dtype=x.dtype)
        return _wide_product(x, weight, self.bias)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        return WeightOnlyScaledLinear(self.weight[rows, columns], self._row_scales()[rows], bias)


class SaturatingLinear(Fp8ScaledLinear):
    """Holds activations to `limit` in magnitude, which bounds each token's scale."""

    def __init__(
        self, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, limit: float
    ) -> None:
        super().__init__(weight, weight_scale, bias)
        self.limit = limit

    def _multiply(self, x: Tensor) -> Tensor:
        limit = min(self.limit, torch.finfo(x.dtype).max)
        return super()._multiply(x.clamp(-limit, limit))

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        scale = self._row_scales()[rows]
        return SaturatingLinear(self.weight[rows, columns], scale, bias, self.limit)
