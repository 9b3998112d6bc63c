"""The shapes suite: the block FP8 GEMM on many models' layers, at uneven M from 17 up."""

from collections.abc import Iterator, Sequence

from narrowgemm.bench import _block_peers, _variants
from narrowgemm.bench._block_operands import each_problem
from narrowgemm.bench._harness import Harness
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

_NAME = "shapes"
# Each (N, K) has one M from each class of the summary.
_TOKENS = {
    (2112, 7168): (24, 333, 4096),  # DeepSeek-V3.
    (24576, 1536): (128, 520, 2050),
    (4096, 7168): (64, 1024, 3000),
    (7168, 2048): (100, 256, 8192),
    (2624, 6144): (48, 777, 2500),  # GLM-5.
    (6144, 2048): (17, 144, 1500),
    (5120, 1536): (72, 200, 6000),  # GLM-4.5 at TP 8.
    (28672, 4096): (33, 400, 1300),  # Llama 3 8B.
    (4096, 14336): (112, 640, 2048),
    (1280, 8192): (80, 900, 5000),  # Llama 3 70B at TP 8.
    (8192, 3584): (32, 160, 3500),
    (12800, 5120): (56, 300, 1100),  # Qwen3-32B at TP 4.
    (5120, 6400): (96, 512, 4096),
    (2048, 4096): (40, 450, 1800),  # Qwen3-30B-A3B.
}


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    problems = [
        (m, *shape)
        for shape in options.shapes_or(harness, list(_TOKENS))
        for m in options.tokens_or(harness, _TOKENS.get(shape, _TOKENS[2624, 6144]))
    ]
    if options.variants:
        yield from _variants.gemm_cases(harness, problems, options.limit)
        return
    for operands in each_problem(harness, problems):
        contenders = [operands.ours(), *_block_peers.contenders(operands)]
        yield Case(_NAME, operands.problem, harness.race(contenders, operands.rotation))


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    peers, title = _block_peers.NAMES, "Block FP8 on many models' shapes"
    cases = with_fastest(of_suite(all_cases, _NAME), peers)
    return [
        times_table(f"{title}, M x N x K, in µs", cases, [OURS, *peers], [FASTEST]),
        summary_table(f"{title}: peer / ours", cases, [(p, OURS) for p in (*peers, FASTEST)]),
    ]


SUITE = Suite(_cases, _tables)
