"""Runs suites, and keeps what they have measured whatever becomes of the run."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import narrowgemm as ng
from narrowgemm.bench import (
    _adapters,
    _cpu,
    _decode,
    _dense,
    _environment,
    _experts,
    _formats,
    _grouped,
    _host,
    _linear,
    _lora,
    _mlp,
    _model,
    _nvfp4,
    _peers,
    _planner,
    _portable,
    _quantize,
    _scaled,
    _shapes,
    _skinny,
    _variants,
)
from narrowgemm.bench._harness import Harness, summarise
from narrowgemm.bench._results import Case, Results
from narrowgemm.bench._suite import Options, Problem

# In the order in which they run: first calls are timed before anything else has loaded a kernel.
SUITES = {
    "host": _host.SUITE,
    "dense": _dense.SUITE,
    "shapes": _shapes.SUITE,
    "model": _model.SUITE,
    "scaled": _scaled.SUITE,
    "skinny": _skinny.SUITE,
    "grouped": _grouped.SUITE,
    "experts": _experts.SUITE,
    "nvfp4": _nvfp4.SUITE,
    "formats": _formats.SUITE,
    "lora": _lora.SUITE,
    "adapters": _adapters.SUITE,
    "linear": _linear.SUITE,
    "mlp": _mlp.SUITE,
    "decode": _decode.SUITE,
    "portable": _portable.SUITE,
    "quantize": _quantize.SUITE,
    "planner": _planner.SUITE,
    "cpu": _cpu.SUITE,
}

_SAVE_EVERY_S = 3.0


def run(
    suites: Sequence[str],
    options: Options | None = None,
    *,
    path: Path | str | None = None,
    on_case: Callable[[Case], None] | None = None,
) -> Results:
    """Run suites by name, writing JSON to `path` as they go.

    A contender that fails is recorded and the run goes on. If the run itself is interrupted or the
    device is lost, the results so far are returned, and their `stopped` says why.
    """
    for name in suites:
        if name not in SUITES:
            raise ValueError(f"suite is {name!r}; it should be one of {', '.join(SUITES)}")
    options = options or Options()
    harness = Harness(_environment.pick_device(options.device), options.rounds)
    cases = (suite.cases(harness, options) for name, suite in SUITES.items() if name in suites)
    # The default, whatever the program has set.
    with ng.configure(dependent_launch="auto"):
        return _record(harness, itertools.chain.from_iterable(cases), path, on_case)


def time_variants(
    problems: Iterable[Problem],
    labels: Sequence[str] | _variants.Labels | None = None,
    options: Options | None = None,
    *,
    path: Path | str | None = None,
) -> Results:
    """Time configurations of the block-scaled GEMM on each (M, N, K), as `--variants` does.

    `labels` is a list for all problems, or a function of M, N and K. By default they are the
    planner's candidates, up to `options.limit`. Keep problems of the same N and K together.
    Dependent launch is on; the other settings are the caller's.
    """
    options = options or Options()
    harness = Harness(_environment.pick_device(options.device), options.rounds)
    select = labels if labels is None or callable(labels) else lambda m, n, k: labels
    return _record(harness, _variants.gemm_cases(harness, problems, options.limit, select), path)


def _record(
    harness: Harness,
    cases: Iterator[Case],
    path: Path | str | None,
    on_case: Callable[[Case], None] | None = None,
) -> Results:
    results = Results(_environment.describe(harness))
    if harness.on_gpu:
        results.environment["versions"] |= _peers.versions()
    started = time.monotonic()

    def save() -> float:
        results.environment["seconds"] = round(time.monotonic() - started, 1)
        if path is not None:
            results.save(Path(path))
        return time.monotonic()

    saved = save()  # A path that cannot be written should fail before the run and not after it.
    try:
        with harness.running():
            for case in cases:
                results.cases.append(case)
                if on_case:
                    on_case(case)
                if time.monotonic() - saved > _SAVE_EVERY_S:
                    saved = save()
        results.stopped = None
    except KeyboardInterrupt:
        results.stopped = "interrupted"
    except Exception as error:  # Minutes of measurements are worth more than a traceback.
        results.stopped = summarise(error)
    finally:
        save()
    return results
