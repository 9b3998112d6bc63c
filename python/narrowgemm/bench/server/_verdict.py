"""Decides whether a contender's figures mean anything: same model, our kernels, same answers."""

import math
import statistics
from collections.abc import Sequence

from narrowgemm.bench.server._options import Contender
from narrowgemm.bench.server._record import ENGINE, LOGPROBS, Record

# Unrelated models are √2 apart. Rounding weights or activations again moves one by far less.
_MOST_DISTANCE = 0.6


def distance(values: Sequence[float], reference: Sequence[float]) -> float:
    """Return the RMS difference of the values that both have, over the reference's deviation."""
    if not all(map(math.isfinite, (*values, *reference))) or len(set(reference)) < 2:
        return math.inf
    count = min(len(values), len(reference))
    difference = math.dist(values[:count], reference[:count]) / math.sqrt(count)
    return difference / statistics.pstdev(reference)


def judge(record: Record, contenders: Sequence[Contender]) -> None:
    """Record as failures the engines that ran, but did not do what they were there for."""
    cases, first = list(record.results.cases), contenders[0].name
    for model in dict.fromkeys(case.problem["model"] for case in cases):
        facts = record.case(model, (ENGINE, None)).details or {}
        scores = record.case(model, (LOGPROBS, None)).details or {}
        own = [case.details or {} for case in cases if case.problem["model"] == model]
        for contender in (each for each in contenders if not each.unquantised):
            name = contender.name
            kernels = [k for details in own for k in details.get(name, {}).get("kernels", ())]
            layers = facts.get(name, {}).get("layers")  # A CPU's profile misses our eager calls.
            is_idle = layers is not None and not any(x["ours"] for x in (*kernels, *layers))
            if contender.run is not None and is_idle:
                error = "the engine made no call of ours; its log says why"
                record.fail(model, (ENGINE, None), name, error)
            if len({facts.get(each, {}).get("weights") for each in (first, name)} - {None}) > 1:
                record.fail(model, (ENGINE, None), name, f"its weights differ from {first}'s")
            for workload, found in scores.get(name, {}).items():
                reference = scores.get(first, scores[name])[workload]
                apart = distance(found["values"], reference["values"])
                if apart > _MOST_DISTANCE:
                    error = f"its log-probabilities are {apart:.2f} from {first}'s in {workload}"
                    record.fail(model, (LOGPROBS, None), name, error)
