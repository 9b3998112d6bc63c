"""The formats suite: MXFP4, INT4 and FP8 with scales per 32, against block FP8 and BF16."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm._operand import map_tensors
from narrowgemm.bench._block_operands import gaussian_tokens
from narrowgemm.bench._block_peers import TORCH_BF16
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._product import Product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import Table, of_suite, summary_table, times_table

_NAME = "formats"
_TOKENS = (1, 16, 128, 4096)
_SHAPES = ((4096, 7168), (7168, 2048), (24576, 1536), (7168, 16384))
# The formats of the weights and of the tokens, which are otherwise BF16.
_PAIRS = {
    "MXFP4": ("mxfp4", None),
    "MXFP4 W4A8": ("mxfp4", "fp8-group"),
    "INT4": ("int4", None),
    "MXFP8": ("mxfp8", "fp8-group32"),
    "FP8 32 x 32": ("fp8-block32", "fp8-group32"),
    "block FP8": ("fp8-block", "fp8-group"),
}
_CUBLAS_ERROR = 2.0**-9  # It may round the parts of a split sum to BF16.


class _Narrow(Product):
    """Our product, on copies of one matrix."""

    def __init__(self, harness: Harness, x: Tensor | ng.Operand, w: list[ng.Operand]) -> None:
        self._x, self._w = x, w
        if isinstance(x, Tensor):
            values, error = x, _checker.FP32_SUMS
        else:
            values, error = x.dequantize(), _checker.FP8_TENSOR_CORES
        super().__init__(harness, values.double(), w[0].dequantize().double(), len(w), error)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Multiply by copy `i` of the weights."""
        return ng.matmul(self._x, self._w[i], out=self.out, kernel=kernel)


class _Wide(Product):
    """torch's product, before anything is quantised."""

    def __init__(self, harness: Harness, x: Tensor, w: list[Tensor]) -> None:
        self._x, self._w = x, w
        super().__init__(harness, x.double(), w[0].double(), len(w), _CUBLAS_ERROR)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Multiply by copy `i` of the weights."""
        return torch.mm(self._x, self._w[i].T, out=self.out)

    def contender(self) -> Contender:
        """Return it as a peer."""
        check = functools.partial(self.check, sum_error=_CUBLAS_ERROR)
        return Contender(TORCH_BF16, lambda i: (self.run(i),), check)


def _copies(harness: Harness, w: ng.Operand) -> list[ng.Operand]:
    return [map_tensors(w, torch.clone) for _ in range(harness.copies(w.codes.nbytes))]


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    for n, k in options.shapes_or(harness, _SHAPES):
        w = gaussian_tokens(n, k, harness.device, 1)
        wide = [w.clone() for _ in range(harness.copies(w.nbytes))]
        formats = {format for format, _ in _PAIRS.values()}
        narrow = {format: _copies(harness, ng.quantize(w, format)) for format in formats}
        for m in options.tokens_or(harness, _TOKENS):
            x = gaussian_tokens(m, k, harness.device)
            peer = _Wide(harness, x, wide)
            contenders = [peer.contender()]
            for name, (weights, tokens) in _PAIRS.items():
                ours = _Narrow(harness, ng.quantize(x, tokens) if tokens else x, narrow[weights])
                contenders.append(dataclasses.replace(ours.ours(name), rotation=ours.rotation))
            yield Case(_NAME, peer.problem, harness.race(contenders, peer.rotation))
        torch.cuda.empty_cache()


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = of_suite(all_cases, _NAME)
    return [
        times_table("Narrow formats, M x N x K, in µs", cases, [*_PAIRS, TORCH_BF16], []),
        summary_table("Narrow formats: BF16 / ours", cases, [(TORCH_BF16, x) for x in _PAIRS]),
    ]


SUITE = Suite(_cases, _tables)
