"""The linear layer of block-scaled FP8."""

import math
from typing import Any

import torch
from torch import Tensor

from narrowgemm._autocast import autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import FORMATS
from narrowgemm._operand import Description, Operand, assemble
from narrowgemm._operation import widen_e8m0
from narrowgemm._quantize import dequantize_fp8
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import ceil_div, require
from narrowgemm.nn._operands import regrid

BLOCK = 128
BLOCK_FORMATS = {
    row.extent: name for name, row in FORMATS.items() if row.extent[1] and row.scales == "float32"
}
_HALF_BLOCK = 64  # The GEMM takes offsets that are multiples of this.
_SMALL_BLOCK, _NARROWEST = 32, 16


class Fp8BlockLinear(QuantizedLinear):
    """FP8 weights with a scale per block. Activations get one per token and block of K.

    The GEMMs take blocks that are 128 or 32 wide. Others have their scales repeated on such a grid,
    which `block_size` and `offset` then describe. Where only a width of 16 fits, each call decodes
    the weight and activations stay wide.

    Args:
        weight: `[N, K]`, `float8_e4m3fn`.
        weight_scale_inv: float32 or `float8_e8m0fnu`, one for each block that `weight` touches. It
            multiplies.
        bias: `[N]`.
        block_size: A block's rows and columns. The columns are a multiple of 16.
        offset: Where a shard starts in N and K of the whole weight. The latter is a multiple of 16.
        **options: `input_scale`, `pow2_scales` and the others of `QuantizedLinear`.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale_inv: Tensor,
        bias: Tensor | None = None,
        *,
        block_size: tuple[int, int] = (BLOCK, BLOCK),
        offset: tuple[int, int] = (0, 0),
        **options: Any,
    ) -> None:
        require("weight", weight, torch.float8_e4m3fn, "N", "K")
        width = math.gcd(block_size[1], offset[1], _SMALL_BLOCK)
        if min(block_size) < 1 or min(offset) < 0 or width < _NARROWEST:
            raise InvalidArgumentError(
                f"the blocks are {list(block_size)} and the weight starts at {list(offset)}; "
                f"along K both should be multiples of {_NARROWEST}"
            )
        given = [(block, start % block) for block, start in zip(block_size, offset, strict=True)]
        counts = (
            ceil_div(n + grid[1], grid[0]) for n, grid in zip(weight.shape, given, strict=True)
        )
        scale = widen_e8m0(weight_scale_inv)
        require("weight_scale_inv", scale, torch.float32, *counts)

        rows, columns = (
            (BLOCK, start % BLOCK) if block % BLOCK == start % _HALF_BLOCK == 0 else (finer, 0)
            for (block, start), finer in zip(given, (1, width), strict=True)
        )
        if columns[0] != BLOCK:
            is_square = math.gcd(*given[0], width) == _SMALL_BLOCK
            rows = (_SMALL_BLOCK if is_square else 1, 0)
        for dim, grid in enumerate((rows, columns)):
            scale = regrid(scale, dim, weight.shape[dim], given[dim], grid)
        block_size, offset = (rows[0], columns[0]), (rows[1], columns[1])
        description = Description(BLOCK_FORMATS.get(block_size, "fp8-group"), offset=offset)
        super().__init__(assemble(description, weight, scale), bias, **options)
        self.block_size, self.offset = block_size, offset
        self._is_plain &= block_size in BLOCK_FORMATS

    @property
    def weight_scale_inv(self) -> Tensor:
        """The scales, on the grid of `block_size` and `offset`."""
        return self.get_buffer("weight_scales")

    @property
    def operand(self) -> Operand:
        """The codes and scales, in the module's own memory."""
        if self.block_size[1] == _NARROWEST:
            raise UnsupportedError(f"no operand has FP8 blocks that are {_NARROWEST} wide")
        return assemble(self._description, *self._held()[:2])

    def _values(self, dtype: torch.dtype) -> Tensor:
        if self.block_size[1] != _NARROWEST:
            return super()._values(dtype)
        codes, scale = self._held()[:2]
        return dequantize_fp8(codes, scale, "group", block_size=_NARROWEST).to(dtype)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.block_size[1] != _NARROWEST:
            return super()._multiply(x, bias)
        self._check_input(x)
        return self._multiply_decoded(autocast(x), bias, torch.float32)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        """Return the layer of those elements. It shares this one's memory."""
        blocks = [
            slice((cut.start + start) // block, ceil_div(cut.stop + start, block))
            for cut, block, start in zip((rows, columns), self.block_size, self.offset, strict=True)
        ]
        codes, scale = self._held()[:2]
        return Fp8BlockLinear(
            codes[rows, columns],
            scale[blocks[0], blocks[1]],
            bias,
            block_size=self.block_size,
            offset=(self.offset[0] + rows.start, self.offset[1] + columns.start),
            **self._options(),
        )
