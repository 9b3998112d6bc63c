"""The kept timings: how they are made from a run, stored, and split for judging."""

import gzip
import json
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgemm.bench._results import Results
from tools.fit_planner.problems import Problem
from tools.fit_planner.tables import ROOT

KEPT = Path(__file__).with_name("timings.json.gz")
PLANNER_SUITE = ROOT / "docs/results/planner.json"
CARD = "h200"

IN_ORDER = "in a model's order"
AFTER_ITSELF = "after itself"
WITH_PDL = "after itself, PDL"

_HELD_OUT_SHARE = 0.3
_METHOD = (
    "tools/fit_planner/measure.py, under default settings. A time is the mean of the middle two of "
    "four graphs' medians, less the median of `stamp_ns`. A row is kind, M, N, K, groups, indices "
    "of labels, µs in a model's order, and µs after itself."
)


@dataclass(frozen=True)
class Race:
    """The µs of some of a problem's candidates, by their labels, when run in one way."""

    order: str
    problem: Problem
    us: dict[str, float]

    @property
    def held_out(self) -> bool:
        """Whether the fit may not see it. That goes by the weight's shape alone."""
        return zlib.crc32(b"%dx%d" % (self.problem.n, self.problem.k)) < _HELD_OUT_SHARE * 2**32


def _samples(layer: dict[str, Any]) -> Iterator[tuple[Problem, str, float, float]]:
    """Yield one graph's ns for a candidate, in a model's order and after itself."""
    problems = [Problem(*problem) for problem in layer["problems"]]
    gemms = len(problems)
    for rounds, replays in zip(layer["rounds"], layer["ns"], strict=True):
        # The first replay also sends the graph to the card.
        ns = [statistics.median(step) for step in zip(*replays[1:], strict=True)]
        for number, picks in enumerate(rounds):
            steps = ns[3 * gemms * number :]
            for gemm, pick in enumerate(picks):
                label = layer["labels"][gemm][pick]
                yield problems[gemm], label, steps[2 * gemms + gemm], steps[2 * gemm + 1]


def keep(run: Path, path: Path = KEPT) -> None:
    """Reduce what `measure` wrote to two times for each candidate."""
    environment, *layers = map(json.loads, run.read_text().splitlines())
    stamp_ns = environment["stamp_ns"] = statistics.median(environment["stamp_ns"])
    labels: dict[str, int] = {}
    rows = []
    for layer in layers:
        # A shape may be in several layers, whose times do not compare.
        samples: dict[Problem, dict[int, list[list[float]]]] = defaultdict(dict)
        for problem, label, *ns in _samples(layer):
            samples[problem].setdefault(labels.setdefault(label, len(labels)), []).append(ns)
        for problem, by_label in samples.items():
            indices = sorted(by_label)
            times = [
                [statistics.median(each[order] for each in by_label[i]) - stamp_ns for i in indices]
                for order in range(2)
            ]
            us = [[float(f"{ns / 1e3:.4g}") for ns in each] for each in times]
            rows.append([*problem, indices, *us])
    kept = {"environment": environment | {"method": _METHOD}, "labels": list(labels), "rows": rows}
    path.write_bytes(gzip.compress(json.dumps(kept, separators=(",", ":")).encode(), mtime=0))


def load(path: Path = KEPT) -> list[Race]:
    """Return the kept races."""
    kept = json.loads(gzip.decompress(path.read_bytes()))
    return [
        Race(
            order,
            Problem(*problem),
            {kept["labels"][i]: t for i, t in zip(indices, us, strict=True)},
        )
        for *problem, indices, in_order, after_itself in kept["rows"]
        for order, us in ((IN_ORDER, in_order), (AFTER_ITSELF, after_itself))
    ]


def _planner_suite() -> list[Race]:
    """Return the races of the benchmark's suite `planner`, whose GEMMs follow themselves."""
    return [
        Race(
            WITH_PDL,
            Problem("block", **case.problem),
            {each.label: each.us for each in case.times.values() if each.label and each.us},
        )
        for case in Results.load(PLANNER_SUITE).cases
    ]


def every_race() -> list[Race]:
    """Return the races of the run that was last kept, if one was, and those of that suite."""
    return (load() if KEPT.exists() else []) + _planner_suite()
