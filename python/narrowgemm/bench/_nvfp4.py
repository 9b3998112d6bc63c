"""The nvfp4 suite: W4A4 and W4A16 against the same weights in BF16, and the quantiser."""

import copy
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _dense, _quantize, _variants
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._product import Product, each_product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

_NAME = "nvfp4"
_QUANTIZE = "nvfp4 quantize"
_TOKENS = (1, 16, 64, 256, 4096)
W4A4, W4A16, BF16 = "W4A4", "W4A16", "torch BF16"
_GLOBAL_SCALE = 512.0  # Gaussian values reach 2688 / 512 at about five deviations.
_VARIANTS = 12  # For each problem, unless --limit says otherwise.
_CHECKED_ROWS = 256


def _gaussian(rows: int, k: int, device: torch.device, seed: int = 0) -> Tensor:
    random = torch.Generator(device).manual_seed(rows * k + rows + seed)
    return torch.randn(rows, k, dtype=torch.bfloat16, device=device, generator=random)


def _encode(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, their 128x4 scales, and the FP64 values that they stand for."""
    codes, linear = ng.quantize_nvfp4(values, _GLOBAL_SCALE, layout="linear")
    scale = ng.convert_nvfp4_scales(linear, values.shape, "linear", "128x4")
    return codes, scale, _checker.decode_nvfp4(codes, linear).div_(_GLOBAL_SCALE)


class Weights:
    """Copies of one weight matrix, in NVFP4 and in BF16, which holds the same values exactly."""

    def __init__(self, harness: Harness, n: int, k: int) -> None:
        codes, scale, self.decoded = _encode(_gaussian(n, k, harness.device))
        self.codes = [codes.clone() for _ in range(harness.copies(n * k * 9 // 16))]
        self.scales = [scale.clone() for _ in self.codes]

    @functools.cached_property
    def wide(self) -> list[Tensor]:
        """The copies in BF16."""
        return [self.decoded.bfloat16() for _ in self.codes]


class Operands(Product):
    """Both modes multiply the same values, so they have one reference and one peer."""

    def __init__(self, harness: Harness, m: int, weights: Weights) -> None:
        x = _gaussian(m, weights.decoded.shape[1], harness.device, seed=1)
        codes, scale, decoded = _encode(x)
        super().__init__(harness, decoded, weights.decoded, len(weights.codes), _checker.FP32_SUMS)
        self.weights, self.wide = weights, decoded.bfloat16()
        alphas = torch.tensor([_GLOBAL_SCALE**-2, 1 / _GLOBAL_SCALE], device=harness.device)
        self.inputs: dict[str, tuple[Tensor, Tensor | None, Tensor]] = {
            W4A4: (codes, scale, alphas[0]),
            W4A16: (self.wide, None, alphas[1]),
        }
        self.mode = W4A4

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights."""
        x, x_scale, alpha = self.inputs[self.mode]
        w, w_scale = self.weights.codes[i], self.weights.scales[i]
        return ng.nvfp4_gemm(x, x_scale, w, w_scale, alpha=alpha, out=self.out, kernel=kernel)

    def in_mode(self, mode: str) -> "Operands":
        """Return the same product as W4A4 or as W4A16."""
        twin = copy.copy(self)
        twin.mode, twin.problem = mode, {"mode": mode, **self.problem}
        return twin

    def peer(self) -> Contender:
        """Return torch's product of the same values in BF16."""
        x, w, out = self.wide, self.weights.wide, self.out
        # cuBLAS may round the parts of a split sum to BF16.
        check = functools.partial(self.check, sum_error=2.0**-9)
        return Contender(BF16, lambda i: (torch.mm(x, w[i].T, out=out),), check)


def _product_cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, _TOKENS, _dense.SHAPES)
    for product in each_product(harness, problems, Weights, Operands):
        modes = {mode: product.in_mode(mode) for mode in (W4A4, W4A16)}
        if not options.variants:
            ours = [way for mode, each in modes.items() for way in both_ways(each.ours(mode))]
            contenders = [*ours, product.peer()]
            yield Case(_NAME, product.problem, harness.race(contenders, product.rotation))
            continue
        limit = _VARIANTS if options.limit is None else options.limit
        for each in modes.values():
            yield _variants.product_case(harness, each, limit)


def _check_quantized(x: Tensor, outputs: Outputs) -> str | None:
    """Compare the last rows' bytes with those of the CPU's reference kernel."""
    first = max(len(x) - _CHECKED_ROWS, 0) // 128 * 128
    expected = ng.quantize_nvfp4(x[first:].cpu(), _GLOBAL_SCALE, kernel="cpu_nvfp4_reference")
    for name, output, wanted in zip(("codes", "scales"), outputs, expected, strict=True):
        if not torch.equal(output[first:].cpu(), wanted):
            return f"the {name} differ from the reference's"
    return None


def _quantizer(inputs: Sequence[Tensor], kernel: str | None = None) -> Contender:
    global_scale = torch.tensor(_GLOBAL_SCALE, device=inputs[0].device)
    quantize = functools.partial(ng.quantize_nvfp4, global_scale=global_scale, kernel=kernel)
    label = kernel or ng.explain(quantize, inputs[0]).label
    return _quantize.quantizer(OURS, quantize, inputs, _check_quantized, label)


def _quantizer_cases(harness: Harness, options: Options) -> Iterator[Case]:
    for n, k in options.shapes_or(harness, _quantize.SHAPES):
        x = _gaussian(n, k, harness.device)
        inputs = [x.clone() for _ in range(harness.copies(x.nbytes))]
        problem, rotation = {"input": "bfloat16", "n": n, "k": k}, harness.rotation(len(inputs))
        if options.variants:
            explanation = ng.explain(ng.quantize_nvfp4, x, _GLOBAL_SCALE)
            labels = _variants.shortlist(explanation, options.limit)
            forced = functools.partial(_quantizer, inputs)
            yield _variants.measure(harness, problem, rotation, explanation, labels, forced)
        else:
            contenders = [*both_ways(_quantizer(inputs)), _quantize.copy(inputs, 9 / 16)]
            yield Case(_QUANTIZE, problem, harness.race(contenders, rotation))
        torch.cuda.empty_cache()


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    yield from _quantizer_cases(harness, options)
    yield from _product_cases(harness, options)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, quantized = of_suite(all_cases, _NAME), of_suite(all_cases, _QUANTIZE)
    return [
        times_table("NVFP4 quantiser, in µs", quantized, [OURS, _quantize.COPY], [_quantize.COPY]),
        times_table("NVFP4, M x N x K, in µs", cases, [W4A4, W4A16, BF16], []),
        summary_table("NVFP4: BF16 / ours", cases, [(BF16, W4A4), (BF16, W4A16)]),
    ]


SUITE = Suite(_cases, _tables)
