"""Times the planner's candidates as they would run in a model, under default settings.

A round gives each of a layer's GEMMs one candidate. It runs each twice, and then the whole layer
in order. A kernel that notes the time runs between any two calls, and stands for the model's other
kernels. So a candidate is timed after itself, and one layer after its last call, with the layer's
other GEMMs in between. Every call reads other weights. A graph holds one round for each candidate;
several graphs give each candidate other neighbours, and another place in the replay.
"""

import collections
import contextlib
import functools
import json
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import narrowgemm as ng
from narrowgemm.bench import _environment
from narrowgemm.bench._harness import Harness, summarise
from tools.fit_planner import problems
from tools.fit_planner.operands import Call, Operands

_GRAPHS = 4
_FAVOURITES = 4  # The planner's first candidates, which are timed however much alike they are.
_REACH = 2.0  # A candidate whose estimate is this many times the least is not worth its time.
_LONG_LAYER_US = 200
_POWER_HUNGRY_TOKENS = 160
_HEAD_START_CYCLES = 1_000_000  # Of spinning, during which the host submits a graph.
_MOST_STAMPS = 1024


def _kernel(label: str) -> str:
    return label.partition(":")[0]


def candidates_of(call: Call) -> list[ng.Candidate]:
    """Return a call's candidates, best first, even those whose split of K rules a fusion out."""
    found = {each.label: each for each in ng.explain(call).candidates}
    for kernel in {_kernel(label) for label in found if "quantises=" in label}:
        with contextlib.suppress(ng.UnsupportedError):
            fused = ng.explain(call, kernel=f"{kernel}:quantises=1").candidates
            found |= {each.label: each for each in fused}
    return sorted(found.values(), key=lambda each: each.estimated_us)


def shortlist(candidates: Sequence[ng.Candidate], count: int) -> list[str]:
    """Return `count` labels: the first few, and then good ones that differ from those taken."""
    tuned = [candidate for candidate in candidates if candidate.label.startswith("sm90_")]
    least_us = tuned[0].estimated_us
    costs = {c.label: math.log(c.estimated_us / least_us) for c in tuned}
    left = [label for label, cost in costs.items() if cost <= math.log(_REACH)][: 10 * count]
    taken: list[str] = []
    seen: collections.Counter[object] = collections.Counter()

    def traits(label: str) -> list[object]:
        """Return its kernel, its loop's arrangement of clusters, and the two together."""
        kernel, _, values = label.partition(":")
        cluster = [
            v
            for v in values.split(",")
            if v.startswith(("split", "cluster", "quantises", "ordered"))
        ]
        return [kernel, (kernel.split("_")[1], *cluster), (kernel, *cluster)]

    all_traits = {label: traits(label) for label in left}
    while left and len(taken) < count:
        repeat_cost = 0 if len(taken) < _FAVOURITES else 0.02
        label = min(
            left, key=lambda c: costs[c] + repeat_cost * sum(seen[t] for t in all_traits[c])
        )
        left.remove(label)
        taken.append(label)
        seen.update(all_traits[label])
    return taken


def deal(labels: Sequence[Sequence[str]], shuffler: random.Random) -> list[list[int]]:
    """Return rounds, of an index for each GEMM. Where possible, a round repeats no kernel."""
    count = max(map(len, labels))
    hands = [shuffler.sample([i % len(each) for i in range(count)], count) for each in labels]
    rounds = []
    for _ in range(count):
        picks, kernels = [], set()
        for each, hand in zip(labels, hands, strict=True):
            pick = next((i for i in hand if _kernel(each[i]) not in kernels), hand[0])
            hand.remove(pick)
            picks.append(pick)
            kernels.add(_kernel(each[pick]))
        rounds.append(picks)
    shuffler.shuffle(rounds)
    return rounds


class Stopwatch:
    """Captures and replays sequences of calls, and tells how long each took."""

    def __init__(self, device: torch.device) -> None:
        from tools.fit_planner.stamp import stamp

        self._stamp = stamp
        self._times = torch.zeros(_MOST_STAMPS, dtype=torch.int64, device=device)
        stamp(self._times, 0)
        # The graphs share their scratch memory, which lasts as long as any of them does.
        self._pool = torch.cuda.graph_pool_handle()
        self.idle = self.capture([lambda: None] * 64)

    def capture(self, steps: Sequence[Callable[[], object]]) -> Callable[[], list[int]]:
        """Return a function that runs the steps, and gives the ns of each with its stamp's."""
        times = self._times[: len(steps) + 1]
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            for slot, step in enumerate(steps):
                self._stamp(times, slot)
                step()
            self._stamp(times, len(steps))
        finally:
            graph.capture_end()

        def replay() -> list[int]:
            torch.cuda._sleep(_HEAD_START_CYCLES)
            graph.replay()
            return list(times.cpu().diff().tolist())

        return replay


def steps_of(
    calls: Sequence[Call], labels: Sequence[Sequence[str]], rounds: Sequence[Sequence[int]]
) -> list[Callable[[], object]]:
    """Return the calls of these rounds, in their order."""
    steps: list[Callable[[], object]] = []
    for picks in rounds:
        layer = [
            functools.partial(call, kernel=each[pick])
            for call, each, pick in zip(calls, labels, picks, strict=True)
        ]
        steps += [step for step in layer for _ in range(2)] + layer
    return steps


def time_layer(
    layer: problems.Layer, operands: Operands, stopwatch: Stopwatch, loaded: set[str]
) -> dict[str, Any]:
    """Return a layer's candidates, each graph's rounds, and the ns of each replay's steps."""
    calls = [operands.call(problem) for problem in layer]
    candidates = list(map(candidates_of, calls))
    long = sum(each[0].estimated_us for each in candidates) > _LONG_LAYER_US
    labels = [shortlist(each, 10 if long else 16) for each in candidates]
    for call, each in zip(calls, labels, strict=True):
        for label in each:
            if _kernel(label) not in loaded:
                call(kernel=label)
                loaded.add(_kernel(label))

    shuffler = random.Random(str(layer))
    rounds = [deal(labels, shuffler) for _ in range(_GRAPHS)]
    ns = []
    for each_graph in rounds:
        replay = stopwatch.capture(steps_of(calls, labels, each_graph))
        replays = [replay()]
        for _ in range(1 if long else 2):
            if layer[0].m >= _POWER_HUNGRY_TOKENS:
                time.sleep(sum(replays[0]) * 1e-9)  # Lets the clocks recover.
            replays.append(replay())
        ns.append(replays)
    return {"problems": layer, "labels": labels, "rounds": rounds, "ns": ns}


def measure(path: Path, deadline: float) -> None:
    """Write a line of JSON about the card and then one for each layer, until `deadline`."""
    harness = Harness(_environment.pick_device("cuda"), _GRAPHS)
    with harness.running(), path.open("x", buffering=1) as file:
        operands, stopwatch = Operands(harness.device), Stopwatch(harness.device)
        idle = [stopwatch.idle() for _ in range(3)][-1]
        print(json.dumps(_environment.describe(harness) | {"stamp_ns": idle}), file=file)
        loaded: set[str] = set()
        parts = problems.parts()
        # What some parts leave of their time goes to the others, in a second turn.
        for _ in range(2):
            for index, (share, layers) in enumerate(parts):
                start, done = time.monotonic(), 0
                end = start + (deadline - start) * share / sum(s for s, _ in parts[index:])
                while time.monotonic() < end and (layer := next(layers, None)):
                    try:
                        record = time_layer(layer, operands, stopwatch, loaded)
                    except RuntimeError as error:
                        print(f"{layer[0]} failed: {summarise(error)}", flush=True)
                        harness.synchronize()  # Raises if the device is lost.
                        continue
                    print(json.dumps(record, separators=(",", ":")), file=file)
                    done += 1
                print(f"part {index}: {done} layers, {time.monotonic() - start:.1f} s", flush=True)
