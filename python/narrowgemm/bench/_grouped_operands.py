"""Gaussian operands of the grouped GEMM, in each of its layouts."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench._block_operands import BLOCK, gaussian_codes
from narrowgemm.bench._harness import Harness, Outputs
from narrowgemm.bench._product import Product
from narrowgemm.compat.deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor

Layout = Literal["contiguous", "masked", "packed"]

_MASKED_ROOM = 2048
_GOLDEN_RATIO = 0.618034


class GroupedWeights:
    """Copies of a stack of weights. The groups share their codes, and differ by a factor."""

    def __init__(self, harness: Harness, groups: int, n: int, k: int, gain: float = 1) -> None:
        codes, scale = gaussian_codes(n, k, (BLOCK, BLOCK), harness.device)
        self.groups, self.n, self.k = groups, n, k
        self.factors = gain * 2 ** (torch.arange(groups, device=codes.device) * _GOLDEN_RATIO % 1)
        copies = range(harness.copies(groups * n * k))
        self.codes = [codes.expand(groups, n, k).contiguous() for _ in copies]
        self.scales = [scale * self.factors.view(-1, 1, 1) for _ in copies]
        self._shared = codes, scale

    @functools.cached_property
    def decoded(self) -> Tensor:
        """The values in FP64, short of each group's factor."""
        return _checker.decode_blocks(*self._shared, (BLOCK, BLOCK))


class GroupedOperands(Product):
    """Groups of the given sizes, laid out with zeros between them."""

    def __init__(
        self, harness: Harness, layout: Layout, sizes: Tensor, mean: int, weights: GroupedWeights
    ) -> None:
        """`sizes` is on the CPU, and `mean` is what the planners are told to expect."""
        device = harness.device
        codes, scale = gaussian_codes(int(sizes.sum()), weights.k, (1, BLOCK), device)
        groups = torch.repeat_interleave(sizes)
        factors = weights.factors[groups.to(device)].unsqueeze(1)
        values = _checker.decode_blocks(codes, scale.double() * factors)
        copies = len(weights.codes)
        super().__init__(harness, values, weights.decoded, copies, _checker.FP8_TENSOR_CORES)
        self.problem = {"layout": layout, "groups": len(sizes), **self.problem, "m": mean}
        self.weights, self.layout, self.mean = weights, layout, mean

        room = sizes if layout == "packed" else -(-sizes // BLOCK) * BLOCK
        shape = [int(room.sum())]
        if layout == "masked":
            shape = [len(sizes), max(int(room.max()), _MASKED_ROOM if harness.on_gpu else 0)]
            room = torch.full_like(sizes, shape[1])
        skipped = (room - sizes).cumsum(0) - (room - sizes)
        self._used = (torch.arange(len(groups)) + skipped[groups]).to(device)
        rows = int(room.sum())

        self.x = self._spread(codes.view(torch.uint8), rows, 0).view(*shape, -1).view(codes.dtype)
        x_scale = self._spread(scale, rows, 1).view(*shape, -1)
        self.x_scale = get_mn_major_tma_aligned_tensor(x_scale)
        self.out = self.out.new_empty(*shape, weights.n)
        if layout == "contiguous":
            self.index = self._spread(groups.to(device, torch.int32), rows, -1)
        else:
            self.index = (sizes if layout == "masked" else sizes.cumsum(0)).to(device, torch.int32)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights. The contiguous layout has no hint to give."""
        name = {"contiguous": "indices", "masked": "counts", "packed": "offsets"}[self.layout]
        hint = 0 if self.layout == "contiguous" else self.mean
        grouping: dict[str, Any] = {name: self.index, "expected_rows": hint}
        operands = self.x, self.x_scale, self.weights.codes[i], self.weights.scales[i]
        return ng.fp8_grouped_gemm(*operands, **grouping, out=self.out, kernel=kernel)

    def check(self, outputs: Outputs, sum_error: float | None = None) -> str | None:
        """Check the rows that hold tokens."""
        return super().check((outputs[0].flatten(0, -2)[self._used],), sum_error)

    def _spread(self, packed: Tensor, rows: int, padding: int) -> Tensor:
        spread = packed.new_full((rows, *packed.shape[1:]), padding)
        spread[self._used] = packed
        return spread
