"""The model suite: a layer's four block FP8 GEMMs, in the order in which a model runs them.

A GEMM that follows itself, as in the dense suite, can be faster than it ever is in a model.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from narrowgemm.bench import _block_peers, _variants
from narrowgemm.bench._block_operands import Operands, Weights
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Shape, Suite
from narrowgemm.bench._tables import (
    FASTEST,
    OURS,
    Table,
    of_suite,
    summary_table,
    times_table,
    with_fastest,
)

TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024)
# (N, K) of qkv, the attention's output, gate with up, and down.
LAYERS = {
    "Qwen3-8B": ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)),
    "Llama-70B, TP 4": ((2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)),
}

_AFTER_KERNELS = "model"
_BACK_TO_BACK = "model, back to back"
_TITLES = {
    _BACK_TO_BACK: "A layer's GEMMs, back to back",
    _AFTER_KERNELS: "A layer's GEMMs, each after a torch kernel",
}


def in_turn(gemms: Sequence[Contender], counters: Tensor | None) -> Contender:
    """Join one library's GEMMs. Adding to `counters` stands for the model's other kernels."""

    def call(i: int) -> Outputs:
        outputs: list[Tensor] = []
        for gemm in gemms:
            if counters is not None:
                counters.add_(1)
            outputs += gemm.call(i)
        return outputs

    def check(outputs: Outputs) -> str | None:
        for number, (gemm, out) in enumerate(zip(gemms, outputs, strict=True), start=1):
            if error := gemm.check((out,)):
                return f"GEMM {number}: {error}" if len(gemms) > 1 else error
        return None

    labels = dict.fromkeys(gemm.label for gemm in gemms if gemm.label)
    return dataclasses.replace(gemms[0], call=call, check=check, label=" ".join(labels) or None)


def _rivals(product: Operands, brief: bool) -> list[Contender]:
    ours = [product.ours()] if brief else both_ways(product.ours())
    return [*ours, *_block_peers.contenders(product)]


def _layer_cases(
    harness: Harness, name: str, shapes: Sequence[Shape], options: Options
) -> Iterator[Case]:
    copies = harness.copies(sum(n * k for n, k in shapes))
    weights = [Weights(harness, n, k, copies=copies) for n, k in shapes]
    counters = torch.zeros(1024, device=harness.device)
    orders = {_AFTER_KERNELS: counters} | ({} if options.brief else {_BACK_TO_BACK: None})
    for m in options.tokens_or(harness, TOKENS):
        products = [Operands(harness, m, each) for each in weights]
        rivals = [_rivals(product, options.brief) for product in products]
        for suite, between in orders.items():
            contenders = [in_turn(gemms, between) for gemms in zip(*rivals, strict=True)]
            times = harness.race(contenders, harness.rotation(copies))
            yield Case(suite, {"model": name, "m": m}, times)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    own_layers = harness.on_gpu and not options.shapes
    layers = LAYERS if own_layers else {"custom": options.shapes_or(harness, ())}
    for name, shapes in layers.items():
        if options.variants:
            problems = options.problems(harness, TOKENS, shapes)
            yield from _variants.gemm_cases(harness, problems, options.limit)
        else:
            yield from _layer_cases(harness, name, shapes, options)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    tables, peers = [], _block_peers.NAMES
    pairs = [(peer, OURS) for peer in (*peers, FASTEST)]
    for suite, title in _TITLES.items():
        cases = with_fastest(of_suite(all_cases, suite), peers)
        tables += [
            times_table(f"{title}, by tokens, in µs", cases, [OURS, *peers], [FASTEST]),
            summary_table(f"{title}: peer / ours", cases, pairs),
        ]
    return tables


SUITE = Suite(_cases, _tables)
