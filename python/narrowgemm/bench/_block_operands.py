"""Gaussian operands of the block-scaled GEMM, and the check of its result."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._suite import Problem
from narrowgemm.bench._tables import OURS

BLOCK = 128
_E4M3_MAX = 448
_CHECKED_ROWS = 64


def _gaussian(rows: int, k: int, block_rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return codes that reach the format's end at four deviations, as quantised data do."""
    random = torch.Generator(device).manual_seed(rows * k + block_rows)
    values = torch.randn(rows, k, device=device, generator=random).mul_(_E4M3_MAX / 4)
    blocks = (-(-rows // block_rows), -(-k // BLOCK))
    scale = (torch.rand(blocks, device=device, generator=random) + 0.5) * (4 / _E4M3_MAX)
    return values.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn), scale


def column_major(scale: Tensor) -> Tensor:
    """Return activation scales as every contender likes them: tokens adjacent, padded to fours."""
    m, k_blocks = scale.shape
    return scale.new_ones(k_blocks, -(-m // 4) * 4).T[:m].copy_(scale)


class Weights:
    """Copies of one weight matrix and its scales."""

    def __init__(self, harness: Harness, n: int, k: int) -> None:
        codes, scale = _gaussian(n, k, BLOCK, harness.device)
        self.n, self.k = n, k
        self.codes = [codes.clone() for _ in range(harness.copies(n * k))]
        self.scales = [scale.clone() for _ in self.codes]

    @functools.cached_property
    def decoded(self) -> Tensor:
        """The values in FP64."""
        return _checker.decode_blocks(self.codes[0], self.scales[0], (BLOCK, BLOCK))


class Operands:
    """M tokens to multiply by some weights, and an output that the contenders share."""

    def __init__(self, harness: Harness, m: int, weights: Weights) -> None:
        self.weights = weights
        self.problem = {"m": m, "n": weights.n, "k": weights.k}
        self.rotation = harness.rotation(len(weights.codes), 2 * m * weights.n * weights.k)
        self.x, scale = _gaussian(m, weights.k, 1, harness.device)
        self.x_scale = column_major(scale)
        self.out = torch.empty(m, weights.n, dtype=torch.bfloat16, device=harness.device)

        # The first and last rows, and random ones between, which meet every part of a tile.
        between = torch.randperm(m, generator=torch.Generator().manual_seed(m))[:_CHECKED_ROWS]
        self.rows = torch.tensor(sorted({0, m - 1, *between.tolist()}), device=harness.device)
        self.decoded = _checker.decode_blocks(self.x, self.x_scale)
        self._reference = _checker.Reference(self.decoded[self.rows], weights.decoded)
        self._sum_error = _checker.FP8_TENSOR_CORES if harness.on_gpu else _checker.FP32_SUMS

    def check(self, outputs: Outputs) -> str | None:
        """Compare every element of the sampled rows with FP64, and look for gaps in the others."""
        (out,) = outputs
        sample = out[self.rows]
        worst = self._reference.error_fractions(sample, self._sum_error).max()
        if (worst <= 1) & ~out.isnan().any():
            return None
        verdict = self._reference.check(sample, self._sum_error)
        if verdict.passed:
            return f"NaN or unwritten at (row, column) {out.isnan().nonzero()[0].tolist()}"
        return f"among {len(sample)} sampled rows, {verdict}"

    def explain(self) -> ng.Explanation:
        """Return the planner's view of this problem under the current settings."""
        w, w_scale = self.weights.codes[0], self.weights.scales[0]
        return ng.explain(ng.fp8_block_gemm, self.x, self.x_scale, w, w_scale, out=self.out)

    def ours(self, name: str = OURS, kernel: str | None = None, **settings: Any) -> Contender:
        """Return our GEMM, on the planner's choice unless `kernel` forces another."""
        x, x_scale, out = self.x, self.x_scale, self.out
        w, w_scale = self.weights.codes, self.weights.scales

        def call(i: int) -> Outputs:
            return (ng.fp8_block_gemm(x, x_scale, w[i], w_scale[i], out=out, kernel=kernel),)

        setting = functools.partial(ng.configure, **{"dependent_launch": True, **settings})
        if kernel is not None:
            return Contender(name, call, self.check, setting, kernel)
        with setting():
            return Contender(name, call, self.check, setting, self.explain().label)


def each_problem(harness: Harness, problems: Iterable[Problem]) -> Iterator[Operands]:
    """Make each problem's operands. Neighbours with the same N and K share their weights."""
    for (n, k), neighbours in itertools.groupby(problems, key=lambda problem: problem[1:]):
        weights = Weights(harness, n, k)
        for m, _, _ in neighbours:
            yield Operands(harness, m, weights)
