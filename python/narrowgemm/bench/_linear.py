"""The linear suite: a block FP8 layer from BF16 input, its quantiser included, against cuBLAS."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _dense, _steps
from narrowgemm.bench._block_operands import Weights
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._product import CONSTANT, Product, each_product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

_NAME = "linear"
_TOKENS = (1, 16)
_TORCH = "torch BF16"
_SERIAL = "no dependent launch"
_MODES = (OURS, CONSTANT, _SERIAL)
_MAX_BF16_ERROR = 0.01


class _Layers(Weights):
    """Copies of one layer, in FP8 and in BF16."""

    def __init__(self, harness: Harness, n: int, k: int) -> None:
        super().__init__(harness, n, k)
        self.narrow = list(map(ng.nn.Fp8BlockLinear, self.codes, self.scales))
        wide = self.decoded.bfloat16()
        self.wide = [wide.clone() for _ in range(harness.copies(wide.nbytes))]


class _Call(Product):
    def __init__(self, harness: Harness, m: int, layers: _Layers) -> None:
        random = torch.Generator(harness.device).manual_seed(m)
        self.x = torch.randn(m, layers.k, device=harness.device, generator=random).bfloat16()
        self.layers = layers
        self.wide_rotation = harness.rotation(len(layers.wide), 2 * m * layers.n * layers.k)
        decoded = _checker.decode_blocks(*ng.quantize_fp8(self.x, "group"))
        copies = len(layers.narrow)
        super().__init__(harness, decoded, layers.decoded, copies, _checker.FP8_TENSOR_CORES)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        out: Tensor = self.layers.narrow[i](self.x)
        return out

    def layer(self, name: str, **settings: Any) -> Contender:
        setting = functools.partial(ng.configure, **settings)
        return Contender(name, lambda i: (self.run(i),), self.check, setting)

    def in_bf16(self) -> Contender:
        def call(i: int) -> Outputs:
            return (torch.nn.functional.linear(self.x, self.layers.wide[i]),)

        def check(outputs: Outputs) -> str | None:
            exact = self.x[self.rows].double() @ self.layers.decoded.T
            error = float((outputs[0][self.rows] - exact).norm() / exact.norm())
            return None if error <= _MAX_BF16_ERROR else f"its error is {error:.2%}"

        return Contender(_TORCH, call, check, rotation=self.wide_rotation)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, _TOKENS, _dense.SHAPES)
    for call in each_product(harness, problems, _Layers, _Call):
        contenders = [
            call.layer(OURS, dependent_launch="auto", constant_weights=False),
            call.layer(CONSTANT, dependent_launch="auto", constant_weights=True),
            call.layer(_SERIAL, dependent_launch=False),
            call.in_bf16(),
        ]
        yield Case(_NAME, call.problem, harness.race(contenders, call.rotation, brisk=True))
    yield from _steps.block_cases(harness, options)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, title = of_suite(all_cases, _NAME), "Block FP8 layers from BF16 input"
    return [
        times_table(f"{title}, M x N x K, in µs", cases, [*_MODES, _TORCH], [_TORCH]),
        summary_table(f"{title}: peer / ours", cases, [(_TORCH, mode) for mode in _MODES]),
        _steps.block_table(all_cases),
    ]


SUITE = Suite(_cases, _tables)
