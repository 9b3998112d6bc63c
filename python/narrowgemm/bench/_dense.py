"""The dense suite: the block-scaled FP8 GEMM on DeepSeek-V3's layer shapes."""

from collections.abc import Iterator, Sequence

from narrowgemm.bench import _block_peers, _floor, _variants
from narrowgemm.bench._block_operands import Operands, each_problem
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._product import CONSTANT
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
_INVARIANT = "batch-invariant"


def _contenders(operands: Operands, brief: bool) -> list[Contender]:
    ours = [operands.ours()]
    if brief:
        return [*ours, *_block_peers.contenders(operands)]
    if len(operands.x) <= FEW_TOKENS:
        ours = [*both_ways(operands.ours()), operands.with_constant_weights()]
    invariant = operands.ours(_INVARIANT, batch_invariant=True)
    return [*ours, *_block_peers.contenders(operands), invariant]


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = options.problems(harness, TOKENS, SHAPES)
    if options.variants:
        yield from _variants.gemm_cases(harness, problems, options.limit)
        return
    for operands in each_problem(harness, problems):
        times = harness.race(_contenders(operands, options.brief), operands.rotation)
        yield Case(NAME, operands.problem, times)
    if not options.brief:
        yield from _floor.cases(harness, options.shapes_or(harness, SHAPES))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    peers = _block_peers.NAMES
    cases, modes = with_fastest(of_suite(all_cases, NAME), peers), [CONSTANT, _INVARIANT]
    pairs = [(peer, OURS) for peer in (*peers, FASTEST)]
    return [
        times_table("Dense block FP8, M x N x K, in µs", cases, [OURS, *peers], [FASTEST]),
        times_table("Our other modes, in µs", cases, [OURS, *modes], []),
        _floor.table(all_cases),
        summary_table(
            "Dense block FP8 in our other modes",
            cases,
            [*((FASTEST, mode) for mode in modes), (OURS, _INVARIANT)],
        ),
        summary_table("Dense block FP8: peer / ours", cases, pairs),
    ]


SUITE = Suite(_cases, _tables)
