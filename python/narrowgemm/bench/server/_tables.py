"""The server benchmark's results as tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from narrowgemm.bench._results import Case
from narrowgemm.bench._tables import MISSING, Table, of_suite, ratio
from narrowgemm.bench.server._models import WITH
from narrowgemm.bench.server._record import DECODE, ENGINE, FIRST_ANSWER, LOGPROBS, PREFILL, SUITE
from narrowgemm.bench.server._verdict import distance

_LISTED_KERNELS = 8
_LONGEST_NAME = 72

Details = dict[str, Any]


def _title(case: Case) -> str:
    measure, size = case.problem["measure"], case.problem.get("size")
    if measure == DECODE:
        return f"decode step, {size} sequence{'s' * (size != 1)}"
    return f"prefill of {size} tokens" if measure == PREFILL else measure


def _start_title(engines: Details) -> str:
    caches = "kept" if any(each["had_caches"] for each in engines.values()) else "empty"
    together = any(each["side_by_side"] for each in engines.values())
    return f"{FIRST_ANSWER}, {caches} caches{', started side by side' * together}"


def _time_cell(case: Case, name: str) -> str:
    us = case.us(name)
    if us is None:
        return "failed" if name in case.times else MISSING
    if case.problem["measure"] == FIRST_ANSWER:
        return f"{us / 1e6:.1f} s"
    rounds = (case.details or {})[name]["rounds"]
    return f"{us / 1e3:.3f} ms ±{statistics.median(abs(x - us) for x in rounds) / us:.1%}"


def _times(model: str, cases: Sequence[Case], engines: Details, names: list[str]) -> Table:
    first, *others = names
    rows = []
    for measure in (DECODE, PREFILL, FIRST_ANSWER):
        for case in (case for case in cases if case.problem["measure"] == measure):
            title = _start_title(engines) if measure == FIRST_ANSWER else _title(case)
            ratios = [ratio(case, first, name) for name in others]
            times = [_time_cell(case, name) for name in names]
            rows.append([title, *times, *(f"{x:.3f}" if x else MISSING for x in ratios)])
    return Table(f"{model}: times", ["", *names, *(f"{first} / {x}" for x in others)], rows)


def _shares(model: str, cases: Sequence[Case], plain: Sequence[Case], names: list[str]) -> Table:
    without, rows = {_title(case): case for case in plain}, []
    for case in (case for case in cases if case.problem["measure"] in (DECODE, PREFILL)):
        if other := without.get(_title(case)):
            times = [(other.us(name), case.us(name)) for name in names]
            rows.append([_title(case), *(f"{a / b:.1%}" if a and b else MISSING for a, b in times)])
    return Table(f"{model}: share of the speed without adapters", ["", *names], rows)


def _layers(model: str, engines: Details, names: list[str]) -> Table:
    rows: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        facts = engines[name]
        for layer in facts.get("layers", ()):
            owner = "ours, " * layer["ours"]
            rows[layer["name"]][name].append(f"{owner}{layer['kernel']} x {layer['count']}")
        for title, key in (("DeepGEMM", "deep_gemm"), ("FlashInfer", "flashinfer")):
            if key in facts:
                scales = ", UE8M0" * (key == "deep_gemm" and facts["ue8m0"])
                rows[title][name].append(f"present{scales}" if facts[key] else "absent")
    cells = [[title, *("; ".join(row[x]) or MISSING for x in names)] for title, row in rows.items()]
    return Table(f"{model}: quantised layers, and the engine's libraries", ["", *names], cells)


def _agreement(model: str, scores: Details, engines: Details, names: list[str]) -> Table:
    first = names[0]
    wide = [name for name in engines if name not in names]
    pairs = [(name, first) for name in names[1:]] + [(a, b) for b in wide for a in names]
    pairs = [pair for pair in pairs if all(name in scores for name in pair)]
    alone = [name for name in names if name in scores]
    rows = []
    for workload, found in next(iter(scores.values()), {}).items():
        of = {name: each[workload] for name, each in scores.items()}
        distances = [distance(of[a]["values"], of[b]["values"]) for a, b in pairs]
        distances += [distance(of[name]["regrouped"], of[name]["values"]) for name in alone]
        rows.append([workload, str(len(found["values"])), *(f"{x:.3f}" for x in distances)])
    header = [*(f"{a} to {b}" for a, b in pairs), *(f"{x}, other batches" for x in alone)]
    title = f"{model}: distances of log-probabilities (0 is equal, 1.41 unrelated)"
    return Table(title, ["", "tokens", *header], rows)


def _sum_cell(kernels: Sequence[Details]) -> str:
    us, launches = (sum(kernel[key] for kernel in kernels) for key in ("us", "launches"))
    return f"{us:.0f} ({launches:.0f})" if kernels else MISSING


def _profiles(model: str, case: Case, names: list[str]) -> Iterator[Table]:
    kernels = {name: (case.details or {}).get(name, {}).get("kernels", []) for name in names}
    weights: dict[tuple[str, bool], float] = defaultdict(float)
    for kernel in (kernel for own in kernels.values() for kernel in own):
        weights[kernel["kind"], kernel["ours"]] += kernel["us"]
    rows = [
        [
            group[0] + ", ours" * group[1],
            *(_sum_cell([k for k in kernels[x] if (k["kind"], k["ours"]) == group]) for x in names),
        ]
        for group in sorted(weights, key=lambda group: -weights[group])
    ]
    if rows:
        rows.append(["all kernels", *(_sum_cell(kernels[name]) for name in names)])
    yield Table(f"{model}: {_title(case)}, µs (launches) by kind", ["", *names], rows)
    rows = [
        [name, k["name"][:_LONGEST_NAME], k["kind"] + ", ours" * k["ours"], _sum_cell([k])]
        for name in names
        for k in kernels[name][:_LISTED_KERNELS]
    ]
    header = ["engine", "kernel", "kind", "µs (launches)"]
    yield Table(f"{model}: {_title(case)}, the longest kernels", header, rows)


def tables(cases: Sequence[Case]) -> list[Table]:
    """Lay out each model's profiles, and then, where they end up in view, its main figures."""
    by_model = defaultdict(list)
    for case in of_suite(cases, SUITE):
        by_model[case.problem["model"]].append(case)
    profiles, main = [], []
    for model, own in by_model.items():
        details = {case.problem["measure"]: case.details or {} for case in own}
        engines = details[ENGINE]
        names = [name for name, facts in engines.items() if not facts["unquantised"]]
        if names:
            profiles += [table for case in own for table in _profiles(model, case, names)]
            main += [
                _layers(model, engines, names),
                _agreement(model, details.get(LOGPROBS, {}), engines, names),
                _times(model, own, engines, names),
                _shares(model, own, by_model.get(model.rpartition(WITH)[0], []), names),
            ]
    return profiles + main
