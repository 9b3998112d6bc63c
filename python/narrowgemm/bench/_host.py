"""The host suite: what a call costs the calling thread, and the first call on a new shape."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm.bench import _block_peers, _linear
from narrowgemm.bench._block_operands import Operands, each_problem
from narrowgemm.bench._harness import Contender, Harness, Outputs, spoil, summarise
from narrowgemm.bench._product import each_product
from narrowgemm.bench._results import Case, Timing
from narrowgemm.bench._suite import Options, Suite
from narrowgemm.bench._tables import OURS, Table, of_suite, times_table
from narrowgemm.compat import deep_gemm

_EAGER = "host"
_FIRST = "first call"
_MODULE = "module"
_COMPAT = "compat.deep_gemm"
_BATCH = 200  # Few enough launches that the driver's queue never fills and blocks the caller.
# No other suite has this N. The values of M reach different kernels, each loaded on first use.
_NEW_TOKENS = (3, 100, 1500)
_NEW_SHAPE = (1408, 3072)
# On a first call these compile for seconds or not at all, as their caches on disk have it.
_COMPILING = (_block_peers.DEEP_GEMM, _block_peers.FLASHINFER)


def _measure(harness: Harness, contender: Contender, calls: int, batches: int) -> Timing:
    """Take the median time to issue a batch of calls, then check the result."""
    timing, samples = Timing(label=contender.label), []
    try:
        with contender.setting():
            for _ in range(batches):
                harness.synchronize()
                start = time.perf_counter()
                for _ in range(calls):
                    outputs = contender.call(0)
                samples.append((time.perf_counter() - start) * 1e6 / calls)
            spoil(outputs)
            timing.error = contender.check(contender.call(0))
        timing.us = round(statistics.median(samples), 2)
    except Exception as error:  # A peer may raise anything, and the others should still run.
        timing.error = summarise(error)
    return timing


def _unplanned(operands: Operands) -> Contender:
    """Return a plain call, without asking for its label, which would plan it ahead of time."""
    w, w_scale = operands.weights.codes[0], operands.weights.scales[0]
    x, x_scale, out = operands.x, operands.x_scale, operands.out

    def call(_: int) -> Outputs:
        return (ng.fp8_block_gemm(x, x_scale, w, w_scale, out=out),)

    return Contender(OURS, call, operands.check)


def _module_cases(harness: Harness, options: Options, calls: int) -> Iterator[Case]:
    """The input has a batch dimension, as in a model. The modules take turns, since hosts drift."""
    problems = options.problems(harness, [1, 16], [(4096, 4096)])
    for call in each_product(harness, problems, _linear.Layers, _linear.Call):
        x, checks = call.x.unsqueeze(0), (call.check, call.in_bf16().check)
        modules = {OURS: call.layers.narrow[0], _block_peers.TORCH_BF16: call.layers.wide[0]}
        contenders = [
            _on_batch(name, module, x, check)
            for (name, module), check in zip(modules.items(), checks, strict=True)
        ]
        with torch.no_grad():
            turns = [
                [_measure(harness, each, calls, 3) for each in contenders]
                for _ in range(harness.rounds)
            ]
        times = {
            name: sorted(timings, key=lambda timing: timing.valid_us or 0)[len(timings) // 2]
            for name, timings in zip(modules, zip(*turns, strict=True), strict=True)
        }
        yield Case(_MODULE, call.problem, times)


def _on_batch(
    name: str, module: torch.nn.Module, x: Tensor, check: Callable[[Outputs], str | None]
) -> Contender:
    return Contender(name, lambda _: (module(x),), lambda outputs: check((outputs[0][0],)))


def _first_call_cases(harness: Harness, options: Options) -> Iterator[Case]:
    for operands in each_problem(harness, options.problems(harness, _NEW_TOKENS, [_NEW_SHAPE])):
        peers = [c for c in _block_peers.contenders(operands) if c.name not in _COMPILING]
        times = {c.name: _measure(harness, c, 1, 1) for c in (_unplanned(operands), *peers)}
        yield Case(_FIRST, operands.problem, times)


def _eager_cases(harness: Harness, options: Options, calls: int) -> Iterator[Case]:
    for operands in each_problem(harness, options.problems(harness, [16], [(576, 7168)])):
        compat = functools.partial(_block_peers.call_as_deep_gemm, deep_gemm, operands)
        contenders = [_unplanned(operands), Contender(_COMPAT, compat, operands.check)]
        contenders += {c.name: c for c in _block_peers.contenders(operands)}.values()
        batches = 2 * harness.rounds + 1
        times = {c.name: _measure(harness, c, calls, batches) for c in contenders}
        yield Case(_EAGER, operands.problem, times)


def _cases(harness: Harness, options: Options) -> Iterator[Case]:
    calls = _BATCH if harness.on_gpu else 2
    if not options.brief:
        yield from _first_call_cases(harness, options)
        yield from _eager_cases(harness, options, calls)
    yield from _module_cases(harness, options, calls)


def _tables(all_cases: Sequence[Case]) -> list[Table]:
    names = [OURS, _COMPAT, *_block_peers.NAMES]
    return [
        times_table(f"Host time of {what}, in µs", of_suite(all_cases, suite), names, peers)
        for suite, what, peers in (
            (_FIRST, "the first call on a new shape", []),
            (_EAGER, "an eager call", []),
            (_MODULE, "an eager module", [_block_peers.TORCH_BF16]),
        )
    ]


SUITE = Suite(_cases, _tables)
