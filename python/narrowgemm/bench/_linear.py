"""The linear suite: a block FP8 layer from BF16 input, its quantiser included.

Each call follows a small torch kernel, whose time is included, as a layer does in a model.
"""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _block_peers, _dense, _model, _peers
from narrowgemm.bench._block_operands import Weights, exact_tokens
from narrowgemm.bench._block_peers import DEEP_GEMM, FLASHINFER, TORCH_BF16
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._product import CONSTANT, Product, each_product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import (
    FASTEST,
    OURS,
    Table,
    of_suite,
    summary_table,
    times_table,
    with_fastest,
)

_NAME = "linear"
_TOKENS = (1, 16)
# Five of DeepSeek-V3's, and two more on which FlashInfer's kernel for decode was tuned.
_SHAPES = (*(shape for shape in _dense.SHAPES if min(shape) > 1024), (2048, 7168), (6144, 2048))
_SERIAL = "no dependent launch"
_MODES = (OURS, CONSTANT, _SERIAL)
_INSIDE = "FlashInfer, quantising inside"
_PEERS = (_INSIDE, FLASHINFER, DEEP_GEMM, TORCH_BF16)
_INSIDE_TOKENS = 24  # It takes no more.
_MAX_BF16_ERROR = 0.01


class Layers(Weights):
    """Copies of one layer, in FP8 and in BF16."""

    def __init__(self, harness: Harness, n: int, k: int) -> None:
        super().__init__(harness, n, k)
        self.narrow = list(map(ng.nn.Fp8BlockLinear, self.codes, self.scales))
        self.wide_copies = harness.copies(2 * n * k)

    @functools.cached_property
    def wide(self) -> list[torch.nn.Linear]:
        """The same values in `torch.nn.Linear`."""
        modules = []
        for _ in range(self.wide_copies):
            modules.append(torch.nn.Linear(self.k, self.n, bias=False, device="meta"))
            modules[-1].weight = torch.nn.Parameter(self.decoded.bfloat16(), requires_grad=False)
        return modules


class Call(Product):
    """M tokens for those layers."""

    def __init__(self, harness: Harness, m: int, layers: Layers) -> None:
        self.x = exact_tokens(m, layers.k, harness.device)
        self.layers = layers
        self.wide_rotation = harness.rotation(layers.wide_copies, 2 * m * layers.n * layers.k)
        copies = len(layers.narrow)
        super().__init__(harness, self.x, layers.decoded, copies, _checker.FP8_TENSOR_CORES)

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Call copy `i` of our module."""
        out: Tensor = self.layers.narrow[i](self.x)
        return out

    def layer(self, name: str, **settings: Any) -> Contender:
        """Return our module under these settings."""
        setting = functools.partial(ng.configure, **settings)
        return Contender(name, lambda i: (self.run(i),), self.check, setting)

    def in_bf16(self) -> Contender:
        """Return torch's module."""
        wide = self.layers.wide

        def check(outputs: Outputs) -> str | None:
            exact = self.x[self.rows].double() @ self.layers.decoded.T
            error = float((outputs[0][self.rows] - exact).norm() / exact.norm())
            return None if error <= _MAX_BF16_ERROR else f"its error is {error:.2%}"

        rotation = self.wide_rotation
        return Contender(TORCH_BF16, lambda i: (wide[i](self.x),), check, rotation=rotation)


def _deep_gemm(call: Call) -> list[Contender]:
    """It has no quantiser, and gets ours."""

    def run(module: ModuleType, i: int) -> Outputs:
        x = ng.quantize(call.x, "fp8-group")
        return (_block_peers.deep_gemm_product(module, x, call.layers, i),)

    return _block_peers.deep_gemm_contenders(run, call.check, beside_ours=True)


def _flashinfer(call: Call) -> list[Contender]:
    module = _peers.load(_peers.FLASHINFER)
    if module is None or not call.x.is_cuda:
        return []
    gemm, codes, scales = module.fp8_blockscale_gemm_sm90, call.layers.codes, call.layers.scales

    def from_bf16(backend: str, i: int) -> Outputs:
        return (gemm(call.x, codes[i], None, scales[i], backend=backend),)

    def after_ours(i: int) -> Outputs:
        x = ng.quantize(call.x, "fp8-group")
        return (gemm(x.codes, codes[i], x.scale, scales[i]),)

    inside = Contender(_INSIDE, functools.partial(from_bf16, "specialized"), call.check)
    own = functools.partial(from_bf16, "deepgemm")
    return [
        *([inside] if len(call.x) <= _INSIDE_TOKENS else []),
        Contender(FLASHINFER, own, call.check, label="its quantiser"),
        Contender(FLASHINFER, after_ours, call.check, label="our quantiser"),
    ]


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    counters = torch.zeros(1024, device=harness.device)
    for call in each_product(harness, options.problems(harness, _TOKENS, _SHAPES), Layers, Call):
        ours = call.layer(OURS, constant_weights=False)
        contenders = [ours, *_flashinfer(call), *_deep_gemm(call)]
        if not options.brief:
            contenders += [
                call.layer(CONSTANT, constant_weights=True),
                call.layer(_SERIAL, dependent_launch=False),
                call.in_bf16(),
            ]
        contenders = [_model.in_turn([each], counters) for each in contenders]
        yield Case(_NAME, call.problem, harness.race(contenders, call.rotation))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = with_fastest(of_suite(all_cases, _NAME), _PEERS)
    title = "Block FP8 layers from BF16 input"
    pairs = [*((peer, OURS) for peer in _PEERS), *((FASTEST, mode) for mode in _MODES)]
    return [
        times_table(f"{title}, M x N x K, in µs", cases, [*_MODES, *_PEERS], [FASTEST]),
        summary_table(f"{title}: peer / ours", cases, pairs),
    ]


SUITE = Suite(_cases, _tables)
