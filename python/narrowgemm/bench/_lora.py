"""The lora suite: Llama 3 8B's layers with many adapters, the MLA steps and the look-up."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench import _lora_peers, _variants
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._launch import both_ways
from narrowgemm.bench._lora_batch import Batch
from narrowgemm.bench._lora_work import Layer, Lookup, MlaStep, Work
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
from narrowgemm.compat import sglang

_NAME = "lora"
_OTHERS = "lora steps"
_LAYERS = {
    "qkv": (4096, (4096, 1024, 1024)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}
_CPU_DIVISOR = 32
_RANKS = (16, 64)
_TOKENS = (1, 32, 128, 4096)
_CPU_TOKENS = (1, 32)
_STEP_TOKENS = (32, 1024)
_MOST_IN_DECODE = 512
_STEPS = ("step_a_q_fwd", "step_b_q_fwd", "step_a_v_fwd", "step_b_v_fwd")
_VARIANTS = 20

_BY_ADAPTER = "ours, triton's form"
_FLOOR = "floor"
_LAUNCH_US = 1.0  # An empty dependent launch on an H200.
_SHARE_OF_PEAK = 0.9  # What large reads reach there.


def _batch(harness: Harness, tokens: int, rank: int) -> Batch:
    prefill = tokens > _MOST_IN_DECODE
    adapters = 8 if prefill else min(max(tokens // 4, 1), 32)
    return Batch(tokens, adapters, rank, prefill, harness.device)


def batches(harness: Harness, options: Options, rank: int) -> list[Batch]:
    """Return one for each number of tokens."""
    all_tokens = options.tokens or (_TOKENS if harness.on_gpu else _CPU_TOKENS)
    return [_batch(harness, tokens, rank) for tokens in all_tokens]


def layers(harness: Harness, options: Options) -> Iterator[tuple[str, Batch, int, Sequence[int]]]:
    """Yield each linear layer's name, a batch for it, its K and its slices' widths."""
    divisor = 1 if harness.on_gpu else _CPU_DIVISOR
    for (name, (k, widths)), rank in itertools.product(_LAYERS.items(), _RANKS):
        for batch in batches(harness, options, rank):
            yield name, batch, k // divisor, tuple(width // divisor for width in widths)


def problem(name: str, batch: Batch) -> dict[str, Any]:
    """Describe a case."""
    return {
        "work": name,
        "batch": f"rank {batch.rank}, {batch.adapters} in use,",
        "m": batch.tokens,
    }


def _works(harness: Harness, options: Options) -> Iterator[tuple[str, str, Callable[[], Work]]]:
    """Yield each problem's suite and name, and a function that allocates it."""
    divisor = 1 if harness.on_gpu else _CPU_DIVISOR
    for name, batch, k, widths in layers(harness, options):
        yield _NAME, name, functools.partial(Layer, harness, batch, k, widths)
    if options.variants:
        return
    for tokens in options.tokens or (_STEP_TOKENS if harness.on_gpu else _CPU_TOKENS):
        batch = _batch(harness, tokens, _RANKS[0])
        for name in _STEPS:
            yield (
                _OTHERS,
                name,
                functools.partial(MlaStep, harness, batch, name, 128 // divisor, 128, 512),
            )
        yield _OTHERS, "look-up", functools.partial(Lookup, harness, batch, 128256 // divisor)


def _contenders(harness: Harness, work: Work) -> list[Contender]:
    ours = [
        work.contender(OURS, work.call(sglang, 16)),
        work.contender(_BY_ADAPTER, work.call(sglang, None)),
    ]
    if not work.batch.prefill:
        ours = [way for contender in ours for way in both_ways(contender)]
    return ours + (_lora_peers.contenders(work) if harness.on_gpu else [])


def _race(harness: Harness, suite: str, name: str, work: Work) -> Case:
    times = harness.race(_contenders(harness, work), work.rotation, brisk=not work.batch.prefill)
    if harness.on_gpu:
        bytes_per_us = ng.device_info(harness.device).memory_gb_per_s * 1e3 * _SHARE_OF_PEAK
        floor_us = work.traffic / bytes_per_us + work.launches * _LAUNCH_US
        times[_FLOOR] = Timing(round(floor_us, 3), "derived")
    return Case(suite, problem(name, work.batch), times)


def _variant_cases(harness: Harness, name: str, layer: Layer, limit: int | None) -> Iterator[Case]:
    """Vary one half at a time, and time both, since each overlaps with the other's launch."""

    def forced(kernel: str) -> Contender:
        shrink, expand = (kernel, None) if "shrink" in kernel else (None, kernel)

        def call(i: int, out: Tensor) -> Tensor:
            return layer.expand(i, layer.shrink(i, shrink), out, expand)

        return layer.contender(OURS, call, label=kernel)

    for half, explanation in (
        ("shrink", ng.explain(layer.shrink, 0)),
        ("expand", ng.explain(layer.expand, 0, layer.shrunk, layer.base)),
    ):
        labels = _variants.shortlist(explanation, _VARIANTS if limit is None else limit)
        described = problem(f"{name} {half}", layer.batch)
        yield _variants.measure(harness, described, layer.rotation, explanation, labels, forced)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    for suite, name, allocate in _works(harness, options):
        work = allocate()
        if options.variants and isinstance(work, Layer):
            yield from _variant_cases(harness, name, work, options.limit)
        else:
            yield _race(harness, suite, name, work)
        del work
        torch.cuda.empty_cache()


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    layers, steps = (
        with_fastest(of_suite(all_cases, suite), _lora_peers.NAMES) for suite in (_NAME, _OTHERS)
    )
    names = [OURS, _BY_ADAPTER, *_lora_peers.NAMES, _FLOOR]
    pairs = [(peer, OURS) for peer in (_FLOOR, *_lora_peers.NAMES)]
    pairs += [(FASTEST, _BY_ADAPTER), (FASTEST, OURS)]
    summary = summary_table("LoRA, against SGLang's back ends", [], pairs)
    rows = []
    for phase, prefill in (("decode", False), ("prefill", True)):
        cases = [case for case in layers if (case.problem["m"] > _MOST_IN_DECODE) == prefill]
        # The last row of a pair covers all of its cases.
        last = {row[0]: row for row in summary_table("", cases, pairs).rows}
        rows += [[pair, phase, *row[2:]] for pair, row in last.items()]
    return [
        times_table("LoRA shrink and expand, by tokens, in µs", layers, names, [FASTEST]),
        times_table("LoRA's MLA steps and look-up, in µs", steps, names, [FASTEST]),
        dataclasses.replace(summary, rows=rows),
    ]


SUITE = Suite(_cases, _tables)
