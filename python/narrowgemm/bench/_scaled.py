"""The scaled suite: the FP8 GEMM with scales per token and channel, in both accumulation modes."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _dense, _variants
from narrowgemm.bench._block_operands import Weights, gaussian_codes
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._product import CONSTANT, Product, each_product
from narrowgemm.bench._results import Case, Timing
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import (
    FASTEST,
    OURS,
    Table,
    describe,
    of_suite,
    summary_table,
    times_table,
    with_fastest,
)

NAME = "scaled"
_ERRORS = "accumulation"
_TORCH = "torch._scaled_mm"
_FAST = ", fast"
_VARIANTS = 40


def _weights(harness: Harness, n: int, k: int) -> Weights:
    return Weights(harness, n, k, block=(1, k))


class _Scaled(Product):
    def __init__(self, harness: Harness, m: int, weights: Weights) -> None:
        self.weights, self.is_fast = weights, False
        # With the weights' seed, M = N would give sums of squares, which fast accumulation biases.
        self.x, self.x_scale = gaussian_codes(m, weights.k, weights.block, harness.device, seed=1)
        x = _checker.decode_blocks(self.x, self.x_scale, weights.block)
        super().__init__(harness, x, weights.decoded, len(weights.codes), _checker.FP8_TENSOR_CORES)

    def fast(self) -> "_Scaled":
        """Return the same product under fast accumulation."""
        twin = copy.copy(self)
        twin.is_fast, twin.sum_error = True, _checker.fast_sum_error(self.weights.k)
        twin.problem = self.problem | {"accumulation": "fast"}
        return twin

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights."""
        operands = self.x, self.x_scale, self.weights.codes[i], self.weights.scales[i]
        return ng.fp8_scaled_gemm(
            *operands, fast_accumulation=self.is_fast, out=self.out, kernel=kernel
        )

    def torch_peer(self, name: str) -> Contender:
        """Return torch's product in the same mode."""

        def call(i: int) -> Outputs:
            w, w_scale = self.weights.codes[i].T, self.weights.scales[i].view(1, -1)
            torch._scaled_mm(
                *(self.x, w, self.x_scale, w_scale),
                out_dtype=self.out.dtype,
                use_fast_accum=self.is_fast,
                out=self.out,
            )
            return (self.out,)

        return Contender(name, call, self.check)


def _contenders(harness: Harness, product: _Scaled) -> list[Contender]:
    fast = product.fast()
    few = len(product.x) <= _dense.FEW_TOKENS
    other_mode = product.with_constant_weights() if few else fast.ours(OURS + _FAST)
    ours = [*both_ways(product.ours()), other_mode]
    if not harness.on_gpu:
        return ours
    return [*ours, product.torch_peer(_TORCH), fast.torch_peer(_TORCH + _FAST)]


def _errors(harness: Harness, k: int, same_sign: bool) -> Case:
    """Measure what each mode loses in the sums alone, so with an FP32 output."""
    size = 2048 if harness.on_gpu else 16
    codes, scale = gaussian_codes(2 * size, k, (1, k), harness.device)
    if same_sign:
        codes.view(torch.uint8).bitwise_and_(0x7F)
    x, w = _checker.decode_blocks(codes, scale, (1, k)).split(size)
    exact = x @ w.T
    out = torch.empty_like(exact, dtype=torch.float32)

    def run(fast: bool) -> None:
        operands = codes[:size], scale[:size], codes[size:], scale[size:]
        ng.fp8_scaled_gemm(*operands, fast_accumulation=fast, out=out)

    times = {}
    for name, fast in ((OURS, False), (OURS + _FAST, True)):
        run(fast)
        error = float((out - exact).norm() / exact.norm())
        times[name] = Timing(label=ng.explain(run, fast).label, relative_error=error)
    signs = "one sign" if same_sign else "Gaussian"
    return Case(_ERRORS, {"terms": signs, "m": size, "n": size, "k": k}, times)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, _dense.TOKENS, _dense.SHAPES)
    limit = _VARIANTS if options.limit is None else options.limit
    for product in each_product(harness, problems, _weights, _Scaled):
        if not options.variants:
            times = harness.race(_contenders(harness, product), product.rotation)
            yield Case(NAME, product.problem, times)
            continue
        product.problem["accumulation"] = "accurate"
        yield _variants.product_case(harness, product, limit)
        if len(product.x) > _dense.FEW_TOKENS:
            yield _variants.product_case(harness, product.fast(), limit)
    if not options.variants:
        for same_sign in (False, True):
            yield from (_errors(harness, k, same_sign) for k in sorted({k for *_, k in problems}))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    modes, peers = [OURS, OURS + _FAST], [_TORCH, _TORCH + _FAST]
    cases, names = with_fastest(of_suite(all_cases, NAME), peers), [*modes, CONSTANT, *peers]
    pairs = [(_TORCH, OURS), (_TORCH + _FAST, OURS + _FAST), (_TORCH, CONSTANT), (FASTEST, OURS)]
    errors = [
        [describe(case), *(f"{case.times[mode].relative_error:.1e}" for mode in modes)]
        for case in of_suite(all_cases, _ERRORS)
    ]
    return [
        times_table("Per-channel FP8, M x N x K, in µs", cases, names, [_TORCH]),
        Table("Relative error of the FP32 sums", ["problem", *modes], errors),
        summary_table("Per-channel FP8: peer / ours", cases, pairs),
    ]


SUITE = Suite(_cases, _tables)
