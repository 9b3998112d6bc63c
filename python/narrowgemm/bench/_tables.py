"""Tables of results, as plain text cells that the terminal and Markdown both show."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from narrowgemm.bench._results import Case, Timing

OURS = "narrowgemm"
FASTEST = "fastest peer"
PDL = ", PDL"  # After a contender's name: the same calls with dependent launch on.
MISSING = "-"

Classes = Sequence[tuple[str, int]]  # The name and the greatest M of each class but the last.
_CLASSES_OF_M: Classes = (("M ≤ 16", 16), ("16 < M ≤ 128", 128), ("128 < M ≤ 1024", 1024))


@dataclass(frozen=True)
class Table:
    """Rows of cells under a header."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def of_suite(cases: Sequence[Case], suite: str) -> list[Case]:
    """Return the cases of one suite."""
    return [case for case in cases if case.suite == suite]


def describe(case: Case) -> str:
    """Return a problem such as "16 x 576 x 7168", after whatever else sets it apart."""
    sizes = " x ".join(str(case.problem[size]) for size in "mnk" if size in case.problem)
    others = [str(value) for name, value in case.problem.items() if name not in ("m", "n", "k")]
    return " ".join([*others, sizes])


def time_cell(case: Case, name: str) -> str:
    """Return a contender's time, or what became of it."""
    timing = case.times.get(name)
    if timing is None:
        return MISSING
    if timing.us is None:
        return "failed"
    return "wrong" if timing.error else f"{timing.us:.1f}"


def ratio(case: Case, above: str, below: str) -> float | None:
    """Return one contender's time over another's, if both were right."""
    numerator, denominator = case.us(above), case.us(below)
    return numerator / denominator if numerator and denominator else None


def ratio_cell(value: float | None) -> str:
    """Return a ratio to two places."""
    return MISSING if value is None else f"{value:.2f}"


def present(cases: Sequence[Case], names: Sequence[str]) -> list[str]:
    """Return those of the contenders that took part, each before its twin with PDL."""
    twins = (twin for name in names for twin in (name, name + PDL))
    return [name for name in twins if any(name in case.times for case in cases)]


def with_fastest(cases: Sequence[Case], peers: Sequence[str], name: str = FASTEST) -> list[Case]:
    """Return the cases with one more contender: whichever peer was right and fastest in each."""

    def extend(case: Case) -> Case:
        right = [(us, peer) for peer in peers if (us := case.us(peer))]
        return replace(case, times=case.times | {name: Timing(*min(right))}) if right else case

    return [extend(case) for case in cases]


def times_table(
    title: str, cases: Sequence[Case], names: Sequence[str], peers: Sequence[str]
) -> Table:
    """Give each case a row: the contenders' times, then each peer's time over ours."""
    names = present(cases, names)
    pairs = list(itertools.product(present(cases, peers), present(cases, [OURS])))
    rows = [
        [
            describe(case),
            *(time_cell(case, name) for name in names),
            *(ratio_cell(ratio(case, *pair)) for pair in pairs),
        ]
        for case in cases
    ]
    ratios = [f"{peer} / ours{ours.removeprefix(OURS)}" for peer, ours in pairs]
    return Table(title, ["problem", *names, *ratios], rows)


def by_class_of_m(cases: Sequence[Case], limits: Classes = _CLASSES_OF_M) -> dict[str, list[Case]]:
    """Group cases by their number of tokens, fewest first, and then all together."""
    classes: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.problem["m"]):
        fits = (name for name, top in limits if case.problem["m"] <= top)
        name = next(fits, f"M > {limits[-1][1]}")
        classes.setdefault(name, []).append(case)
    return {**classes, "all": list(cases)} if len(classes) > 1 else classes


def summary_table(
    title: str,
    cases: Sequence[Case],
    pairs: Sequence[tuple[str, str]],
    limits: Classes = _CLASSES_OF_M,
) -> Table:
    """Give the geometric mean and the worst shape of each (peer, ours), by class of M."""
    rows = []
    with_twins = [(peer, twin) for peer, ours in pairs for twin in present(cases, [ours])]
    for peer, ours in with_twins:
        raced = [case for case in cases if peer in case.times and ours in case.times]
        for name, entered in by_class_of_m(raced, limits).items():
            ratios = [(r, describe(case)) for case in entered if (r := ratio(case, peer, ours))]
            if ratios:
                mean = statistics.geometric_mean(value for value, _ in ratios)
                worst, shape = min(ratios)
                count = f"{len(ratios)} of {len(entered)}"
                rows.append([f"{peer} / {ours}", name, count, f"{mean:.2f}", f"{worst:.2f}", shape])
    return Table(title, ["times", "tokens", "shapes", "geometric mean", "worst", "at"], rows)
