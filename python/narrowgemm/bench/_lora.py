"""The lora suite: Llama 3 8B's layers with many adapters, the MLA steps and the look-up."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench import _peers, _variants
from narrowgemm.bench._harness import Contender, Harness
from narrowgemm.bench._lora_batch import Batch
from narrowgemm.bench._lora_work import Layer, Lookup, MlaStep, Work
from narrowgemm.bench._results import Case, Timing
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, summary_table, times_table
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
_TRITON, _CSGMV, _LONG_CHUNKS, _SGLANG = "triton", "csgmv", "csgmv, 128", "SGLang"
_FLOOR = "floor"
_LAUNCH_US = 1.0  # An empty dependent launch on an H200.
_SHARE_OF_PEAK = 0.9  # What large reads reach there.

_PEER_MODULES = (
    "chunked_embedding_lora_a",
    "chunked_sgmv_expand",
    "chunked_sgmv_shrink",
    "embedding_lora_a",
    "gate_up_lora_b",
    "kv_b_lora_absorbed",
    "qkv_lora_b",
    "sgemm_lora_a",
    "sgemm_lora_b",
)

_dependent = functools.partial(ng.configure, dependent_launch=True)


def _peer() -> SimpleNamespace | None:
    """Return SGLang's functions, ready for weights of a new shape."""
    modules = [_peers.load(f"{_peers.SGLANG}.{name}") for name in _PEER_MODULES]
    if not all(modules):
        return None
    members = {name: value for module in modules for name, value in vars(module).items()}
    # Its shrink keeps compiled kernels by a key that leaves out the pool's rank.
    for member in members.values():
        if type(member).__name__ == "CachedKernel":
            member.kernel_cache.clear()
    return SimpleNamespace(**members)


def _batch(harness: Harness, tokens: int, rank: int) -> Batch:
    prefill = tokens > _MOST_IN_DECODE
    adapters = 8 if prefill else min(max(tokens // 4, 1), 32)
    return Batch(tokens, adapters, rank, prefill, harness.device)


def _problem(name: str, batch: Batch) -> dict[str, Any]:
    return {
        "work": name,
        "batch": f"rank {batch.rank}, {batch.adapters} in use,",
        "m": batch.tokens,
    }


def _works(harness: Harness, options: Options) -> Iterator[tuple[str, str, Callable[[], Work]]]:
    """Yield each problem's suite and name, and a function that allocates it."""
    divisor = 1 if harness.on_gpu else _CPU_DIVISOR
    all_tokens = options.tokens or (_TOKENS if harness.on_gpu else _CPU_TOKENS)
    for (name, (k, widths)), rank, tokens in itertools.product(_LAYERS.items(), _RANKS, all_tokens):
        sizes = k // divisor, tuple(width // divisor for width in widths)
        yield _NAME, name, functools.partial(Layer, harness, _batch(harness, tokens, rank), *sizes)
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
    contenders = [
        work.contender(OURS, work.call(sglang, 16), _dependent),
        work.contender(_BY_ADAPTER, work.call(sglang, None), _dependent),
    ]
    if harness.on_gpu and (peer := _peer()):
        chunks = {_TRITON: None, _CSGMV: 16} | ({_LONG_CHUNKS: 128} if work.batch.prefill else {})
        contenders += [work.contender(name, work.call(peer, size)) for name, size in chunks.items()]
    return contenders


def _race(harness: Harness, suite: str, name: str, work: Work) -> Case:
    times = harness.race(_contenders(harness, work), work.rotation, brisk=not work.batch.prefill)
    case = Case(suite, _problem(name, work.batch), times)
    if peers := [(us, peer) for peer in (_TRITON, _CSGMV) if (us := case.us(peer))]:
        times[_SGLANG] = Timing(*min(peers))
    if harness.on_gpu:
        bytes_per_us = ng.device_info(harness.device).memory_gb_per_s * 1e3 * _SHARE_OF_PEAK
        floor_us = work.traffic / bytes_per_us + work.launches * _LAUNCH_US
        times[_FLOOR] = Timing(round(floor_us, 3), "derived")
    return case


def _variant_cases(harness: Harness, name: str, layer: Layer, limit: int | None) -> Iterator[Case]:
    """Vary one half at a time, and time both, since each overlaps with the other's launch."""

    def forced(kernel: str) -> Contender:
        shrink, expand = (kernel, None) if "shrink" in kernel else (None, kernel)

        def call(i: int, out: Tensor) -> Tensor:
            return layer.expand(i, layer.shrink(i, shrink), out, expand)

        return layer.contender(OURS, call, _dependent, kernel)

    for half, explanation in (
        ("shrink", ng.explain(layer.shrink, 0)),
        ("expand", ng.explain(layer.expand, 0, layer.shrunk, layer.base)),
    ):
        labels = _variants.shortlist(explanation, _VARIANTS if limit is None else limit)
        problem = _problem(f"{name} {half}", layer.batch)
        yield _variants.measure(harness, problem, layer.rotation, explanation, labels, forced)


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
    layers = of_suite(all_cases, _NAME)
    names = [OURS, _BY_ADAPTER, _TRITON, _CSGMV, _LONG_CHUNKS, _FLOOR]
    pairs = [(_SGLANG, OURS), (_SGLANG, _BY_ADAPTER), (_LONG_CHUNKS, OURS), (_FLOOR, OURS)]
    summary = summary_table("LoRA, against the faster of SGLang's two back ends", [], pairs)
    rows = []
    for phase, prefill in (("decode", False), ("prefill", True)):
        cases = [case for case in layers if (case.problem["m"] > _MOST_IN_DECODE) == prefill]
        # The last row of a pair covers all of its cases.
        last = {row[0]: row for row in summary_table("", cases, pairs).rows}
        rows += [[pair, phase, *row[2:]] for pair, row in last.items()]
    return [
        times_table("LoRA shrink and expand, by tokens, in µs", layers, names, [_SGLANG]),
        times_table(
            "LoRA's MLA steps and look-up, in µs", of_suite(all_cases, _OTHERS), names, [_SGLANG]
        ),
        dataclasses.replace(summary, rows=rows),
    ]


SUITE = Suite(_cases, _tables)
