"""The dense suite: the block-scaled FP8 GEMM on DeepSeek-V3's layer shapes."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from narrowgemm.bench import _block_peers, _floor, _variants
from narrowgemm.bench._block_operands import Operands, each_problem
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table

NAME = "dense"
TOKENS = (1, 16, 64, 128, 256, 1024, 4096)
SHAPES = (
    (2112, 7168),
    (576, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
)

FEW_TOKENS = 128  # Up to here, the gaps between launches are a large part of the time.
CONSTANT = "constant weights"
_SERIAL = "no dependent launch"
_INVARIANT = "batch-invariant"
_BETWEEN = " + kernel"


def _with_kernel_between(contender: Contender, counters: Tensor) -> Contender:
    """Put a small ordinary kernel before each call, as a model's other layers do."""

    def call(i: int) -> Outputs:
        counters.add_(1)
        return contender.call(i)

    return dataclasses.replace(contender, name=contender.name + _BETWEEN, call=call)


def _contenders(harness: Harness, operands: Operands) -> list[Contender]:
    rivals = [operands.ours(), *_block_peers.contenders(operands)]
    modes = [operands.ours(_INVARIANT, batch_invariant=True)]
    if len(operands.x) <= FEW_TOKENS:
        counters = torch.zeros(1024, device=harness.device)
        modes += [
            operands.ours(CONSTANT, constant_weights=True),
            operands.ours(_SERIAL, dependent_launch=False),
            *(_with_kernel_between(rival, counters) for rival in rivals),
        ]
    return rivals + modes


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, TOKENS, SHAPES)
    if options.variants:
        yield from _variants.gemm_cases(harness, problems, options.limit)
        return
    for operands in each_problem(harness, problems):
        times = harness.race(_contenders(harness, operands), operands.rotation)
        yield Case(NAME, operands.problem, times)
    yield from _floor.cases(harness, options.shapes_or(harness, SHAPES))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, peers = of_suite(all_cases, NAME), _block_peers.NAMES
    few = [case for case in cases if _SERIAL in case.times]
    between = [name + _BETWEEN for name in (OURS, *peers)]
    modes = [(peer, mode) for peer in peers for mode in (CONSTANT, _SERIAL, _INVARIANT)]
    modes += [(peer, between[0]) for peer in between[1:]] + [(OURS, _INVARIANT)]
    return [
        times_table("Dense block FP8, M x N x K, in µs", cases, [OURS, _INVARIANT, *peers], peers),
        times_table("Other ways to launch, in µs", few, [OURS, CONSTANT, _SERIAL, *between], []),
        _floor.table(all_cases),
        summary_table("Dense block FP8 in our other modes", cases, modes),
        summary_table("Dense block FP8: peer / ours", cases, [(peer, OURS) for peer in peers]),
    ]


SUITE = Suite(_cases, _tables)
