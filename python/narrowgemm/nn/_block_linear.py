"""The linear layer of block-scaled FP8."""

import math

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._linear import linear
from narrowgemm._operand import assemble
from narrowgemm._operation import widen_e8m0
from narrowgemm._quantize import dequantize_fp8
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import ceil_div, require, single

BLOCK = 128
_HALF_BLOCK = 64  # The GEMM takes offsets that are multiples of this.
_NARROWEST = 16


def regrid(
    scale: Tensor, dim: int, size: int, old: tuple[int, int], new: tuple[int, int]
) -> Tensor:
    """Repeat scales along an axis of `size` elements, onto a grid that nests in theirs.

    A grid is the length of its blocks, and how far into the first one the elements start.
    """
    if old == new:
        return scale
    starts = torch.arange(ceil_div(size + new[1], new[0]), device=scale.device) * new[0] - new[1]
    return scale.index_select(dim, (starts + old[1]) // old[0])


class Fp8BlockLinear(QuantizedLinear):
    """FP8 weights with a scale per block. Activations are quantised per token and 128 channels.

    Other blocks than 128 x 128 have their scales repeated on a grid that the GEMM takes, which
    `block_size` and `offset` then describe. Blocks narrower than 128 cost a product for each that
    fits into 128.

    Args:
        weight: `[N, K]`, `float8_e4m3fn`.
        weight_scale_inv: float32 or `float8_e8m0fnu`, one for each block that `weight` touches. It
            multiplies.
        bias: `[N]`.
        input_scale: One float32 element: a static scale for all activations.
        block_size: A block's rows and columns. The columns are a multiple of 16.
        offset: Where a shard starts in N and K of the whole weight. The latter is a multiple of 16.
        pow2_scales: Rounds the activations' scales up to powers of two.
    """

    weight: Tensor
    weight_scale_inv: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale_inv: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        block_size: tuple[int, int] = (BLOCK, BLOCK),
        offset: tuple[int, int] = (0, 0),
        pow2_scales: bool = False,
    ) -> None:
        require("weight", weight, torch.float8_e4m3fn, "N", "K")
        super().__init__(weight.shape[0], weight.shape[1], bias)
        width = math.gcd(block_size[1], offset[1], BLOCK)
        if min(block_size) < 1 or min(offset) < 0 or width < _NARROWEST:
            raise InvalidArgumentError(
                f"the blocks are {list(block_size)} and the weight starts at {list(offset)}; "
                f"along K both should be multiples of {_NARROWEST}"
            )
        given = [(block, start % block) for block, start in zip(block_size, offset, strict=True)]
        counts = (
            ceil_div(n + grid[1], grid[0]) for n, grid in zip(weight.shape, given, strict=True)
        )
        weight_scale_inv = widen_e8m0(weight_scale_inv)
        require("weight_scale_inv", weight_scale_inv, torch.float32, *counts)

        grids = [
            (BLOCK, start % BLOCK) if block % BLOCK == start % _HALF_BLOCK == 0 else (finer, 0)
            for (block, start), finer in zip(given, (1, width), strict=True)
        ]
        for dim, size in enumerate(weight.shape):
            weight_scale_inv = regrid(weight_scale_inv, dim, size, given[dim], grids[dim])
        self.block_size = (grids[0][0], grids[1][0])
        self.offset = (grids[0][1], grids[1][1])
        self.pow2_scales = pow2_scales
        self._hold(
            weight=weight,
            weight_scale_inv=weight_scale_inv,
            input_scale=single("input_scale", input_scale),
        )

    def dequantize(self) -> Tensor:
        """Return the weight's values as a new `[N, K]` tensor of float32."""
        width = self.offset[1] or self.block_size[1]
        scale = regrid(self._row_scales(), 1, self.in_features, self._grid(1), (width, 0))
        return dequantize_fp8(self.weight, scale, "group", block_size=width)

    def _grid(self, dim: int) -> tuple[int, int]:
        return self.block_size[dim], self.offset[dim]

    def _row_scales(self) -> Tensor:
        return regrid(self.weight_scale_inv, 0, self.out_features, self._grid(0), (1, 0))

    def _multiply(self, x: Tensor) -> Tensor:
        if self.block_size[1] != BLOCK:
            return self._multiply_narrow_blocks(x)
        return self._product(x, self.weight_scale_inv, self.bias, None, x.dtype)

    def _product(
        self,
        x: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        addend: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        format = "fp8-block" if self.block_size[0] == BLOCK else "fp8-group"
        static = self.input_scale
        return linear(
            x,
            assemble((format, None, self.offset), self.weight, scale),
            bias=bias,
            addend=addend,
            input_scale=static,
            pow2_scales=self.pow2_scales and static is None,
            out_dtype=dtype,
        )

    def _multiply_narrow_blocks(self, x: Tensor) -> Tensor:
        """The GEMM has one scale for 128 of K, so each pass keeps one block of those in `x`."""
        width, blocks = self.block_size[1], self.weight_scale_inv.shape[1]
        passes = BLOCK // width
        turns = torch.arange(self.in_features, device=x.device) // width % passes
        firsts = torch.arange(0, blocks, passes, device=x.device)
        total = x.new_zeros((x.shape[0], self.out_features), dtype=torch.float32)
        for turn in range(min(passes, blocks)):
            scale = self.weight_scale_inv[:, (firsts + turn).clamp(max=blocks - 1)]
            kept, bias = torch.where(turns == turn, x, 0), None if turn else self.bias
            total = self._product(kept, scale, bias, total, torch.float32)
        return total.to(x.dtype)

    def _cut(self, rows: slice, columns: slice, bias: Tensor | None) -> QuantizedLinear:
        blocks = [
            slice((cut.start + start) // block, ceil_div(cut.stop + start, block))
            for cut, (block, start) in ((rows, self._grid(0)), (columns, self._grid(1)))
        ]
        return Fp8BlockLinear(
            self.weight[rows, columns],
            self.weight_scale_inv[blocks[0], blocks[1]],
            bias,
            input_scale=self.input_scale,
            block_size=self.block_size,
            offset=(self.offset[0] + rows.start, self.offset[1] + columns.start),
            pow2_scales=self.pow2_scales,
        )
