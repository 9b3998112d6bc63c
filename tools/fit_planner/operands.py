"""Calls whose weights are cut from a few large pools, so that none is still in L2."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench._block_operands import BLOCK, column_major, gaussian_codes
from tools.fit_planner.problems import Problem

Call = Callable[..., object]
"""Runs a product on the next weights. It takes `kernel=`."""

_POOL_BYTES = 2 << 30
_SEED_ROWS = 4096
_ALIGNMENT = 1024  # In elements.


class _Pool:
    """Hands out views of one tensor, each beyond the last."""

    def __init__(self, values: Tensor, size: int, blank: bool) -> None:
        raw = values.flatten().view(torch.uint8)
        filled = raw.new_empty(size) if blank else raw.repeat(-(-size // len(raw)))
        self._values = filled.view(values.dtype)
        self._next = 0

    def take(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        start = self._next if self._next + count <= len(self._values) else 0
        self._next = start + -(-count // _ALIGNMENT) * _ALIGNMENT
        return self._values[start : start + count].view(shape)


class Operands:
    """Gaussian data in every format; or, if `blank`, untouched memory for calls only to plan."""

    def __init__(self, device: torch.device, blank: bool = False) -> None:
        self.device, self._blank = device, blank
        rows = BLOCK if blank else _SEED_ROWS
        codes, scales = gaussian_codes(rows, rows, (1, BLOCK), device)
        wide = torch.randn(codes.shape, dtype=torch.bfloat16, device=device)
        nibbles, nibble_scales = ng.quantize_nvfp4(wide, 512.0)
        self._fp8, self._bf16, self._fp4 = (
            _Pool(values, _POOL_BYTES, blank) for values in (codes, wide, nibbles)
        )
        self._fp8_scales, self._fp4_scales = (
            _Pool(values, _POOL_BYTES // 8, blank) for values in (scales, nibble_scales)
        )

    def call(self, problem: Problem) -> Call:
        """Return the product, with an input and an output of its own."""
        kind, m, n, k, groups = problem
        rows, n_blocks, k_blocks = m * groups, -(-n // BLOCK), -(-k // BLOCK)
        out = torch.empty(rows, n, dtype=torch.bfloat16, device=self.device)
        is_wide = kind in ("bf16", "nvfp4", "linear", "norm")
        x = (self._bf16 if is_wide else self._fp8).take(rows, k)
        x = x if self._blank else x.clone()
        codes, scales = self._fp8.take, self._fp8_scales.take

        if kind == "bf16":
            return lambda kernel=None: ng.gemm(x, self._bf16.take(n, k), out=out, kernel=kernel)
        if kind == "nvfp4":
            return lambda kernel=None: ng.nvfp4_gemm(
                *(x, None, self._fp4.take(n, k // 2)),
                self._fp4_scales.take(n_blocks * BLOCK, -(-k // 64) * 4),
                out=out,
                kernel=kernel,
            )
        if kind in ("channel", "channelfast"):
            scaled = functools.partial(ng.fp8_scaled_gemm, x, scales(m, 1).clone(), out=out)
            return lambda kernel=None: scaled(
                codes(n, k), scales(n, 1), fast_accumulation=kind == "channelfast", kernel=kernel
            )
        if kind in ("linear", "norm"):
            layer = functools.partial(ng.linear, x, out=out)
            if kind == "norm":
                layer = functools.partial(
                    layer, before=ng.RMSNorm(x[0].clone()), residual=x.clone()
                )
            return lambda kernel=None: layer(
                ng.Operand(codes(n, k), scales(n_blocks, k_blocks), "fp8-block"), kernel=kernel
            )
        x_scale = column_major(scales(rows, k_blocks))
        if kind == "block":
            return lambda kernel=None: ng.fp8_block_gemm(
                x, x_scale, codes(n, k), scales(n_blocks, k_blocks), out=out, kernel=kernel
            )
        offsets = _routed(groups, rows).cumsum(0).to(self.device, torch.int32)
        return lambda kernel=None: ng.fp8_grouped_gemm(
            *(x, x_scale, codes(groups, n, k), scales(groups, n_blocks, k_blocks)),
            offsets=offsets,
            expected_rows=m,
            out=out,
            kernel=kernel,
        )


def _routed(groups: int, rows: int) -> Tensor:
    """Return the sizes of groups whose popularity differs by up to 30% from the mean."""
    random = torch.Generator().manual_seed(rows)
    popularity = 0.7 + 0.6 * torch.rand(groups, generator=random)
    picks = torch.multinomial(popularity, rows, replacement=True, generator=random)
    return picks.bincount(minlength=groups)
