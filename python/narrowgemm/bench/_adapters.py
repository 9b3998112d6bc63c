"""The adapters suite: the time that adapters add to a whole layer."""

from collections.abc import Iterator, Sequence

import torch

from narrowgemm.bench import _experts, _lora, _lora_peers
from narrowgemm.bench._adapted_layers import OURS_ALONE, THEIRS_ALONE, AdaptedExperts, AdaptedLinear
from narrowgemm.bench._expert_layers import LayerWeights
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._results import Case, Timing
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

_NAME = "adapters"
_EXPERT_RANK = 16
_CLASSES = (("M ≤ 128", 128),)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    for name, batch, k, widths in _lora.layers(harness, options):
        layer = AdaptedLinear(harness, batch, k, widths)
        peers = _lora_peers.contenders(layer) if harness.on_gpu else []
        times = harness.race([*layer.ours(), *peers], layer.rotation)
        yield Case(_NAME, _lora.problem(name, batch), times)
        del layer, peers
        torch.cuda.empty_cache()
    for model in _experts.models(harness)[::3]:  # The smallest and the largest.
        weights = LayerWeights(harness, model)
        for batch in _lora.batches(harness, options, _EXPERT_RANK):
            experts = AdaptedExperts(harness, batch, weights)
            times = harness.race(experts.ours(), experts.rotation)
            yield Case(_NAME, _lora.problem(f"experts of {model.name}", batch), times)
            del experts
            torch.cuda.empty_cache()


def _added(case: Case) -> Case:
    """Each contender's time less its own layer's. One that noise hides has no figure."""
    alone = {OURS: OURS_ALONE, **dict.fromkeys(_lora_peers.NAMES, THEIRS_ALONE)}
    pairs = {name: (case.us(name), case.us(base)) for name, base in alone.items()}
    times = {
        name: Timing(us - base) for name, (us, base) in pairs.items() if us and base and us > base
    }
    return Case(_NAME, case.problem, times)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    cases, peers = of_suite(all_cases, _NAME), _lora_peers.NAMES
    added = with_fastest([_added(case) for case in cases], peers)
    pairs = [(peer, OURS) for peer in (*peers, FASTEST)]
    names = [OURS_ALONE, OURS, THEIRS_ALONE, *peers]
    return [
        times_table("Layers with adapters, by tokens, in µs", cases, names, []),
        times_table("The time that adapters add, in µs", added, [OURS, *peers], [FASTEST]),
        summary_table("The time that adapters add: peer / ours", added, pairs, _CLASSES),
    ]


SUITE = Suite(_cases, _tables)
