"""Our own configurations against each other, which shows how well the planner chooses."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import narrowgemm as ng
from narrowgemm.bench._block_operands import each_problem
from narrowgemm.bench._harness import Contender, Harness, Rotation
from narrowgemm.bench._launch import dependent
from narrowgemm.bench._product import Product
from narrowgemm.bench._results import Case
from narrowgemm.bench._suite import Problem
from narrowgemm.bench._tables import (
    MISSING,
    Table,
    by_class_of_m,
    describe,
    of_suite,
    ratio_cell,
    time_cell,
)

NAME = "variants"
CHOSEN = "chosen"
_DEFAULT_LIMIT = 100
_FINALISTS = 3
_REACH = 3.0  # A kernel whose best estimate is this many times the least is not worth its time.
_CLOSE = 1.07
_LISTED = 50

Labels = Callable[[int, int, int], Iterable[str]]


def shortlist(explanation: ng.Explanation, limit: int | None) -> list[str]:
    """Return the first `limit` candidates, and the first of each other kernel within reach."""
    candidates = explanation.candidates
    limit = _DEFAULT_LIMIT if limit is None else limit or len(candidates)
    reach_us = _REACH * candidates[0].estimated_us
    labels, kernels = [], set()
    for rank, candidate in enumerate(candidates):
        # An estimate of 0 marks a fallback without a cost model.
        if rank < limit or (
            candidate.kernel not in kernels and 0 < candidate.estimated_us <= reach_us
        ):
            labels.append(candidate.label)
            kernels.add(candidate.kernel)
    return labels


def measure(
    harness: Harness,
    problem: dict[str, Any],
    rotation: Rotation,
    explanation: ng.Explanation,
    labels: Iterable[str],
    forced: Callable[..., Contender],
) -> Case:
    """Sample every label quickly, then race the fastest few against the planner's choice.

    `forced(kernel=label)` makes the contender. The race's times are under "chosen" and the labels.
    Dependent launch is on, and each GEMM follows itself.
    """
    estimates = {candidate.label: candidate.estimated_us for candidate in explanation.candidates}
    chosen = explanation.label

    def contender(label: str) -> Contender:
        return dataclasses.replace(forced(kernel=label), setting=dependent)

    variants = [
        harness.sample(contender(label), rotation) for label in dict.fromkeys([chosen, *labels])
    ]
    right = sorted((v.valid_us, v.label) for v in variants if v.valid_us and v.label)
    finalists = {CHOSEN: chosen} | {
        label: label for _, label in right[:_FINALISTS] if label != chosen
    }
    times = harness.race(
        [dataclasses.replace(contender(label), name=name) for name, label in finalists.items()],
        rotation,
        brisk=True,
    )
    for timing in (*variants, *times.values()):
        if timing.label in estimates:
            timing.estimated_us = round(estimates[timing.label], 3)
    return Case(NAME, problem, times, variants)


def gemm_cases(
    harness: Harness, problems: Iterable[Problem], limit: int | None, labels: Labels | None = None
) -> Iterator[Case]:
    """Measure the block-scaled GEMM's configurations: `labels(m, n, k)`, else the shortlist."""
    for operands in each_problem(harness, problems):
        yield product_case(harness, operands, limit, labels)


def product_case(
    harness: Harness, product: Product, limit: int | None, labels: Labels | None = None
) -> Case:
    """Likewise measure one dense product of any kind."""
    with dependent():
        explanation = product.explain()
    problem = product.problem
    wanted = labels(*(problem[size] for size in "mnk")) if labels else shortlist(explanation, limit)
    return measure(harness, problem, product.rotation, explanation, wanted, product.ours)


def _fastest(case: Case) -> str:
    return min(case.times, key=lambda name: case.us(name) or float("inf"))


def _loss(case: Case) -> float:
    """Return the chosen time over the best; infinity if the choice failed."""
    chosen_us, best_us = case.us(CHOSEN), case.us(_fastest(case))
    return chosen_us / best_us if chosen_us and best_us else float("inf")


def tables(all_cases: Sequence[Case]) -> list[Table]:
    """Lay out the planner's worst choices, and the share of them that is close to the best."""
    cases = of_suite(all_cases, NAME)
    worst = [
        [
            describe(case),
            *(
                cell
                for name in (CHOSEN, _fastest(case))
                for cell in (case.times[name].label or MISSING, time_cell(case, name))
            ),
            ratio_cell(_loss(case)),
        ]
        for case in sorted(cases, key=_loss, reverse=True)[:_LISTED]
    ]
    shares = []
    for name, members in by_class_of_m([case for case in cases if "m" in case.problem]).items():
        close = sum(_loss(case) <= _CLOSE for case in members) / len(members)
        loser = max(members, key=_loss)
        shares.append(
            [name, str(len(members)), f"{close:.1%}", ratio_cell(_loss(loser)), describe(loser)]
        )
    return [
        Table(
            "The planner's choice against our fastest, worst first",
            ["problem", CHOSEN, "µs", "fastest", "µs", "chosen / fastest"],
            worst,
        ),
        Table(
            "The planner's choices",
            ["tokens", "points", f"within {_CLOSE - 1:.0%} of the fastest", "worst", "at"],
            shares,
        ),
    ]
