"""Gaussian operands of the block-scaled GEMM."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._product import Product, each_product
from narrowgemm.bench._suite import Problem, Shape

BLOCK = 128
_E4M3_MAX = 448


def gaussian_codes(
    rows: int, k: int, block: Shape, device: torch.device, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return codes that reach the format's end at four deviations, as quantised data do."""
    random = torch.Generator(device).manual_seed(rows * k + block[0] + seed)
    values = torch.randn(rows, k, device=device, generator=random).mul_(_E4M3_MAX / 4)
    blocks = (-(-rows // block[0]), -(-k // block[1]))
    scale = (torch.rand(blocks, device=device, generator=random) + 0.5) * (4 / _E4M3_MAX)
    return values.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn), scale


def gaussian_tokens(m: int, k: int, device: torch.device, seed: int = 0) -> Tensor:
    """Return BF16 values of deviation 1."""
    random = torch.Generator(device).manual_seed(m * k + seed)
    return torch.randn(m, k, device=device, generator=random).bfloat16()


def exact_tokens(m: int, k: int, device: torch.device) -> Tensor:
    """Return BF16 values that lose nothing in any quantiser, so that one reference serves all."""
    x = gaussian_codes(m, k, (1, BLOCK), device)[0].bfloat16()
    x[:, ::BLOCK] = _E4M3_MAX
    return x.div_(128)


def column_major(scale: Tensor) -> Tensor:
    """Return activation scales as every contender likes them: tokens adjacent, padded to fours."""
    m, k_blocks = scale.shape
    return scale.new_ones(k_blocks, -(-m // 4) * 4).T[:m].copy_(scale)


class Weights:
    """Copies of one weight matrix and its scales."""

    def __init__(
        self,
        harness: Harness,
        n: int,
        k: int,
        block: Shape = (BLOCK, BLOCK),
        copies: int = 0,
        gain: float = 1,
    ) -> None:
        """By default there are enough `copies` to outgrow the cache by themselves."""
        codes, scale = gaussian_codes(n, k, block, harness.device)
        self.n, self.k, self.block = n, k, block
        self.codes = [codes.clone() for _ in range(copies or harness.copies(n * k))]
        self.scales = [scale * gain for _ in self.codes]

    @functools.cached_property
    def operands(self) -> list[ng.Operand]:
        """The copies as `linear` takes them."""
        pairs = zip(self.codes, self.scales, strict=True)
        return [ng.Operand(*pair, "fp8-block") for pair in pairs]

    @functools.cached_property
    def decoded(self) -> Tensor:
        """The values in FP64."""
        return _checker.decode_blocks(self.codes[0], self.scales[0], self.block)


class Operands(Product):
    """M tokens to multiply by some weights."""

    def __init__(self, harness: Harness, m: int, weights: Weights) -> None:
        self.weights = weights
        self.x, scale = gaussian_codes(m, weights.k, (1, BLOCK), harness.device)
        self.x_scale = column_major(scale)
        self.decoded = _checker.decode_blocks(self.x, self.x_scale)
        copies = len(weights.codes)
        super().__init__(harness, self.decoded, weights.decoded, copies, _checker.FP8_TENSOR_CORES)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights."""
        w, w_scale = self.weights.codes[i], self.weights.scales[i]
        return ng.fp8_block_gemm(self.x, self.x_scale, w, w_scale, out=self.out, kernel=kernel)


def each_problem(harness: Harness, problems: Iterable[Problem]) -> Iterator[Operands]:
    """Make each problem's operands. Neighbours with the same N and K share their weights."""
    return each_product(harness, problems, Weights, Operands)
