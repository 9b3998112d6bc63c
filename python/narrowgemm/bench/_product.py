"""What the dense products' suites share: the check of a result, and our contender."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._suite import Problem
from narrowgemm.bench._tables import OURS, PDL

CONSTANT = "constant weights"
_CHECKED_ROWS = 64

W = TypeVar("W")
P = TypeVar("P", bound="Product")


class Product(abc.ABC):
    """A product over some copies of its weights, and an output that the contenders share."""

    def __init__(
        self,
        harness: Harness,
        x: Tensor,
        w: Tensor,
        copies: int,
        sum_error: float,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """`x` and `w` are the operands' values. `sum_error` applies on a GPU."""
        (m, k), n = x.shape, len(w)
        self.problem: dict[str, Any] = {"m": m, "n": n, "k": k}
        self.rotation = harness.rotation(copies, 2 * m * n * k)
        self.out = torch.empty(m, n, dtype=out_dtype, device=harness.device)
        self.sum_error = sum_error if harness.on_gpu else _checker.FP32_SUMS

        # The first and last rows, and random ones between, which meet every part of a tile.
        between = torch.randperm(m, generator=torch.Generator().manual_seed(m))[:_CHECKED_ROWS]
        self.rows = torch.tensor(sorted({0, m - 1, *between.tolist()}), device=harness.device)
        self._reference = _checker.Reference(x[self.rows], w)

    @abc.abstractmethod
    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights, and return `out`."""

    def check(self, outputs: Outputs, sum_error: float | None = None) -> str | None:
        """Compare every element of the sampled rows with FP64, and look for gaps in the others."""
        (out,), sum_error = outputs, sum_error or self.sum_error
        sample = out[self.rows]
        worst = self._reference.error_fractions(sample, sum_error).max()
        if (worst <= 1) & ~out.isnan().any():
            return None
        verdict = self._reference.check(sample, sum_error)
        if verdict.passed:
            return f"NaN or unwritten at (row, column) {out.isnan().nonzero()[0].tolist()}"
        return f"among {len(sample)} sampled rows, {verdict}"

    def explain(self) -> ng.Explanation:
        """Return the planner's view of this problem under the current settings."""
        return ng.explain(self.run, 0)

    def ours(self, name: str = OURS, kernel: str | None = None, **settings: Any) -> Contender:
        """Return our GEMM, on the planner's choice unless `kernel` forces another."""
        setting = functools.partial(ng.configure, **settings)
        with setting():
            label = kernel or self.explain().label
        return Contender(name, lambda i: (self.run(i, kernel),), self.check, setting, label)

    def with_constant_weights(self) -> Contender:
        """Return our GEMM under the promise of constant weights, with PDL on."""
        return self.ours(CONSTANT + PDL, dependent_launch=True, constant_weights=True)


def each_product(
    harness: Harness,
    problems: Iterable[Problem],
    make_weights: Callable[[Harness, int, int], W],
    make_product: Callable[[Harness, int, W], P],
) -> Iterator[P]:
    """Make each problem's operands. Neighbours with the same N and K share their weights."""
    for (n, k), neighbours in itertools.groupby(problems, key=lambda problem: problem[1:]):
        weights = make_weights(harness, n, k)
        for m, _, _ in neighbours:
            yield make_product(harness, m, weights)
