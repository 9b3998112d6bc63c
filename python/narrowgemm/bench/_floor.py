"""The read floor: the time of a kernel that only reads the weights once, by dependent launch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from narrowgemm.bench import _peers
from narrowgemm.bench._harness import Contender, Harness, Outputs
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Shape
from narrowgemm.bench._tables import MISSING, Table, describe, of_suite, time_cell

FLOOR = "read floor"
_SUITE = "floor"
_LARGE_READ = (32768, 32768)  # 1 GiB, beside which the launch is negligible.
_WORDS_AND_WARPS = ((2048, 4), (8192, 8), (16384, 16))


def cases(harness: Harness, shapes: Sequence[Shape]) -> Iterator[Case]:
    """Time the reading of N x K bytes for each shape, and of one very large one."""
    if not _can_run(harness):
        return
    random = torch.Generator(harness.device).manual_seed(0)
    for n, k in (*shapes, _LARGE_READ):
        words = torch.empty(-(-n * k // 4), dtype=torch.int32, device=harness.device)
        words.random_(generator=random)
        copies = [words.clone() for _ in range(harness.copies(n * k))]
        times = harness.race(readers(harness, copies), harness.rotation(len(copies)))
        yield Case(_SUITE, {"n": n, "k": k}, times)


def readers(harness: Harness, copies: Sequence[Tensor]) -> list[Contender]:
    """Return each setting of the kernel that reads `copies[i]`, if it can run here."""
    if not _can_run(harness):
        return []
    words = [copy.view(-1).view(torch.int32) for copy in copies]
    return [_reader(words, block, warps) for block, warps in _WORDS_AND_WARPS]


def _can_run(harness: Harness) -> bool:
    return harness.on_gpu and _peers.load(_peers.TRITON) is not None


def _reader(copies: Sequence[Tensor], block: int, warps: int) -> Contender:
    sums = copies[0].new_empty(-(-len(copies[0]) // block))
    dependent = torch.cuda.get_device_capability() >= (9, 0)

    def call(i: int) -> Outputs:
        from narrowgemm.bench._read_kernel import sum_blocks

        sum_blocks(copies[i], sums, block, warps, dependent)
        return (sums,)

    def check(outputs: Outputs) -> str | None:
        missed = int(outputs[0].sum() - copies[0].sum()) % (1 << 32)
        return "the sum of the words is wrong" if missed else None

    return Contender(FLOOR, call, check, label=f"{block * 4 >> 10} KiB to {warps} warps")


def times(all_cases: Sequence[Case]) -> dict[Shape, float | None]:
    """Return the floor of each (N, K) that has one."""
    found = of_suite(all_cases, _SUITE)
    return {(case.problem["n"], case.problem["k"]): case.us(FLOOR) for case in found}


def bandwidth(all_cases: Sequence[Case]) -> float | None:
    """Return the card's rate for large reads in TB/s, if it was measured."""
    us = times(all_cases).get(_LARGE_READ)
    return _LARGE_READ[0] * _LARGE_READ[1] / us / 1e6 if us else None


def table(all_cases: Sequence[Case]) -> Table:
    """Lay out the floors. The last row's rate is the card's bandwidth for large reads."""
    rows = []
    for case in of_suite(all_cases, _SUITE):
        size, us = case.problem["n"] * case.problem["k"], case.us(FLOOR)
        rate = f"{size / us / 1e6:.2f}" if us else MISSING
        rows.append([describe(case), f"{size / 1e6:.1f}", time_cell(case, FLOOR), rate])
    return Table("Only reading the weights", ["N x K", "MB", "µs", "TB/s"], rows)
