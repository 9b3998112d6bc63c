"""The skinny suite: BF16 products of few tokens, as in attention, routing and a model's head."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm import _checker
from narrowgemm.bench import _dense, _floor, _peers, _variants
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._product import Product, each_product
from narrowgemm.bench._results import Case, Timing
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

NAME = "skinny"
_TOKENS = (1, 4, 8, 16, 32, 64, 128, 256)
_FUSED_A, _ROUTER, _HEAD = "fused-A", "router", "head"
# DeepSeek-V3's, and the head of Llama 3 8B.
_LAYERS = {(2112, 7168): _FUSED_A, (256, 7168): _ROUTER, (128256, 4096): _HEAD}

_TRTLLM = "TensorRT-LLM"
_TRTLLM_TOKENS = 16
_DERIVED = "TensorRT-LLM, derived"
# Its time over cuBLAS's by M, as measured on an H200 with CUDA 13.0.
_TRTLLM_SHARES = {
    _FUSED_A: {1: 10.7 / 14.3, 4: 10.4 / 14.5, 8: 10.2 / 14.7, 16: 11.2 / 15.5},
    _ROUTER: {1: 3.2 / 7.8, 4: 3.7 / 7.8, 8: 4.9 / 8.1, 16: 6.4 / 8.2},
}
_CUBLAS = "cuBLAS"
_TORCH_CPU = "torch"
_PEERS = (_TRTLLM, _DERIVED, _CUBLAS, _TORCH_CPU)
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
        fits = self.layer in _TRTLLM_SHARES and len(self.x) <= _TRTLLM_TOKENS and self.x.is_cuda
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


def _add_derived(case: Case) -> None:
    """Where TensorRT-LLM's kernel did not run, scale its recorded time by cuBLAS's."""
    share = _TRTLLM_SHARES.get(case.problem["layer"], {}).get(case.problem["m"])
    if share and not case.us(_TRTLLM) and (cublas_us := case.us(_CUBLAS)):
        case.times[_DERIVED] = Timing(round(share * cublas_us, 3), "derived from cuBLAS's time")


def _race(harness: Harness, product: _Skinny) -> Case:
    contenders = [product.ours(), *product.trtllm_peers(), product.torch_peer()]
    if len(product.x) <= _TRTLLM_TOKENS:
        contenders.append(product.ours(_dense.CONSTANT, constant_weights=True))
    if len(product.x) == 1 and product.weights[0].nbytes % 4 == 0:
        contenders += _floor.readers(harness, product.weights)
    case = Case(NAME, product.problem, harness.race(contenders, product.rotation))
    _add_derived(case)
    return case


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
    cases = of_suite(all_cases, NAME)
    names = [OURS, _dense.CONSTANT, *_PEERS, _floor.FLOOR]
    pairs = [(peer, ours) for ours in (OURS, _dense.CONSTANT) for peer in _PEERS]
    return [
        times_table("Skinny BF16, M x N x K, in µs", cases, names, _PEERS),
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
