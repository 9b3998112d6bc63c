"""The skinny suite: BF16 products of few tokens, as in attention, routing and a model's head."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _floor, _peers, _variants
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._launch import both_ways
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

NAME = "skinny"
_TOKENS = (1, 4, 8, 16, 32, 64, 128, 256)
_FUSED_A, _ROUTER, _HEAD = "fused-A", "router", "head"
# DeepSeek-V3's, and the head of Llama 3 8B.
_LAYERS = {(2112, 7168): _FUSED_A, (256, 7168): _ROUTER, (128256, 4096): _HEAD}

_TRTLLM = "TensorRT-LLM"
_TRTLLM_TOKENS = 16
_CUBLAS = "cuBLAS"
_TORCH_CPU = "torch"
_PEERS = (_TRTLLM, _CUBLAS, _TORCH_CPU)
# torch lets cuBLAS add the parts of a split sum in BF16.
_TORCH_SUM_ERROR = 2.0**-11
_VARIANTS = 60


def _gaussian(rows: int, k: int, seed: int, device: torch.device) -> Tensor:
    random = torch.Generator(device).manual_seed(seed)
    return torch.randn(rows, k, dtype=torch.bfloat16, device=device, generator=random)


def _weights(harness: Harness, n: int, k: int) -> list[Tensor]:
    w = _gaussian(n, k, 0, harness.device)
    return [w.clone() for _ in range(harness.copies(w.nbytes))]


class _Skinny(Product):
    def __init__(self, harness: Harness, m: int, weights: list[Tensor]) -> None:
        n, k = weights[0].shape
        self.x, self.weights = _gaussian(m, k, m, harness.device), weights
        self.layer = _LAYERS.get((n, k), "BF16")
        dtype = torch.float32 if self.layer == _ROUTER else torch.bfloat16
        super().__init__(harness, self.x, weights[0], len(weights), _checker.FP32_SUMS, dtype)
        self.problem["layer"] = self.layer

    def run(self, i: int, kernel: str | None = None) -> Tensor:
        """Make our call on copy `i` of the weights."""
        return ng.gemm(self.x, self.weights[i], out=self.out, kernel=kernel)

    def torch_peer(self) -> Contender:
        """Return torch's product, whose output is always BF16."""
        out = torch.empty_like(self.out, dtype=torch.bfloat16)
        return Contender(
            _CUBLAS if out.is_cuda else _TORCH_CPU,
            lambda i: (torch.mm(self.x, self.weights[i].T, out=out),),
            functools.partial(self.check, sum_error=_TORCH_SUM_ERROR),
        )

    def trtllm_peers(self) -> list[Contender]:
        """Return TensorRT-LLM's kernel in each setting, if it is here and takes this problem."""
        fits = (
            self.layer in (_FUSED_A, _ROUTER) and len(self.x) <= _TRTLLM_TOKENS and self.x.is_cuda
        )
        if not fits or not (module := _peers.load(_peers.TRTLLM)):
            return []
        function = module.router_gemm if self.layer == _ROUTER else module.fused_a_gemm

        def call(dependent_launch: bool, i: int) -> Outputs:
            function(self.x, self.weights[i], self.out, dependent_launch)
            return (self.out,)

        return [
            Contender(_TRTLLM, functools.partial(call, flag), self.check, label=label)
            for flag, label in ((True, "dependent launch on"), (False, "dependent launch off"))
        ]


def _race(harness: Harness, product: _Skinny) -> Case:
    contenders = [*both_ways(product.ours()), *product.trtllm_peers(), product.torch_peer()]
    if len(product.x) <= _TRTLLM_TOKENS:
        contenders.append(product.with_constant_weights())
    if len(product.x) == 1 and product.weights[0].nbytes % 4 == 0:
        contenders += _floor.readers(harness, product.weights)
    return Case(NAME, product.problem, harness.race(contenders, product.rotation))


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, _TOKENS, list(_LAYERS))
    limit = _VARIANTS if options.limit is None else options.limit
    for product in each_product(harness, problems, _weights, _Skinny):
        if not options.variants:
            yield _race(harness, product)
        else:
            # A replay over a head's gigabyte takes milliseconds, so it gets fewer configurations.
            fewer = product.layer == _HEAD and options.limit is None
            yield _variants.product_case(harness, product, limit // 6 if fewer else limit)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases = with_fastest(of_suite(all_cases, NAME), _PEERS)
    names = [OURS, CONSTANT, *_PEERS, _floor.FLOOR]
    pairs = [(peer, ours) for ours in (OURS, CONSTANT) for peer in (*_PEERS, FASTEST)]
    return [
        times_table("Skinny BF16, M x N x K, in µs", cases, names, [FASTEST]),
        *(
            summary_table(
                f"Skinny {layer}: peer / ours",
                [case for case in cases if case.problem["layer"] == layer],
                pairs,
            )
            for layer in dict.fromkeys(case.problem["layer"] for case in cases)
        ),
    ]


SUITE = Suite(_cases, _tables)
