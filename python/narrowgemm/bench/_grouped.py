"""The grouped suite: DeepSeek-V3's two expert products, in DeepGEMM's layouts and in ours."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from types import ModuleType

import torch

from narrowgemm.bench import _block_peers, _floor, _variants
from narrowgemm.bench._grouped_operands import GroupedOperands, GroupedWeights, Layout
from narrowgemm.bench._harness import Harness, Outputs
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import (
    MISSING,
    OURS,
    Table,
    describe,
    of_suite,
    present,
    summary_table,
    times_table,
)

_NAME = "grouped"
_PACKED = "packed, with offsets"
_SHAPES = ((4096, 7168), (7168, 2048))
_VARIANTS = 40
_FEW_ROWS = 64  # Up to here, reading the weights is nearly all of the time.

# For each number of groups, the layouts and the groups' mean sizes.
_Groupings = dict[int, list[tuple[Layout, int]]]
_GROUPINGS: _Groupings = {
    8: [("contiguous", 4096)],
    32: [("contiguous", 256), ("contiguous", 64), ("masked", 4), ("masked", 20), ("masked", 192)],
    6: [("masked", 1024)],
}


def _groupings(harness: Harness, options: Options) -> _Groupings:
    if harness.on_gpu and not options.tokens:
        return _GROUPINGS
    layouts: tuple[Layout, ...] = ("contiguous", "masked")
    means = options.tokens or (4, 20)
    return {32 if harness.on_gpu else 3: [(layout, m) for layout in layouts for m in means]}


def _call_deep_gemm(operands: GroupedOperands, module: ModuleType, i: int) -> Outputs:
    a, b = (operands.x, operands.x_scale), (operands.weights.codes[i], operands.weights.scales[i])
    if operands.layout == "masked":
        module.fp8_m_grouped_gemm_nt_masked(a, b, operands.out, operands.index, operands.mean)
    else:
        module.m_grouped_fp8_gemm_nt_contiguous(a, b, operands.out, operands.index)
    return (operands.out,)


def _case(
    harness: Harness, options: Options, layout: Layout, mean: int, weights: GroupedWeights
) -> Case:
    draws = torch.rand(weights.groups, generator=torch.Generator().manual_seed(mean))
    sizes = (mean * (0.7 + 0.6 * draws)).long().clamp(min=1)
    operands = GroupedOperands(harness, layout, sizes, mean, weights)
    if options.variants:
        limit = _VARIANTS if options.limit is None else options.limit
        return _variants.product_case(harness, operands, limit)
    contenders = [
        *both_ways(operands.ours()),
        *both_ways(GroupedOperands(harness, "packed", sizes, mean, weights).ours(_PACKED)),
    ]
    if harness.on_gpu:
        call = functools.partial(_call_deep_gemm, operands)
        contenders += _block_peers.deep_gemm_contenders(call, operands.check)
    return Case(_NAME, operands.problem, harness.race(contenders, operands.rotation))


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    for n, k in options.shapes_or(harness, _SHAPES):
        for groups, members in _groupings(harness, options).items():
            weights = GroupedWeights(harness, groups, n, k)
            for layout, mean in members:
                yield _case(harness, options, layout, mean, weights)
            torch.cuda.empty_cache()
    if not options.variants:
        yield from _floor.cases(harness, ())


def _bandwidth_table(cases: Sequence[Case], card: float | None) -> Table:
    rows = []
    for name, case in itertools.product(present(cases, [OURS]), cases):
        us, problem = case.us(name), case.problem
        if us and problem["m"] <= _FEW_ROWS:
            rate = problem["groups"] * problem["n"] * problem["k"] / us / 1e6
            shares = (f"{card:.2f}", f"{rate / card:.0%}") if card else (MISSING, MISSING)
            rows.append([describe(case), name, f"{rate:.2f}", *shares])
    header = ["problem", "contender", "its weights", "the card's large reads", "share"]
    return Table("Grouped block FP8: bandwidth in TB/s", header, rows)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, peer = of_suite(all_cases, _NAME), _block_peers.DEEP_GEMM
    title = "Grouped block FP8: layout, groups, mean M x N x K, in µs"
    return [
        times_table(title, cases, [OURS, _PACKED, peer], [peer]),
        _bandwidth_table(cases, _floor.bandwidth(all_cases)),
        summary_table("Grouped block FP8: peer / ours", cases, [(peer, OURS), (peer, _PACKED)]),
    ]


SUITE = Suite(_cases, _tables)
