"""`narrowgemm selftest`."""

import platform
import re
import time
from collections import defaultdict
from collections.abc import Sequence

import torch
import typer

import narrowgemm as ng
from narrowgemm import _selftest
from narrowgemm._selftest import Outcome
from narrowgemm.bench import _environment
from narrowgemm.bench._harness import Harness
from narrowgemm.bench._tables import Table
from narrowgemm.cli._inspect import describe_build, describe_resources
from narrowgemm.cli._output import DeviceOption, show

_LISTED_FAULTS = 20


def selftest(device: DeviceOption = None) -> None:
    """Check every kernel that the device supports, and print a report for a bug report."""
    started = time.monotonic()
    chosen = _environment.pick_device(device)
    # This comes first, so that it is there even if a kernel ends the process.
    _show_environment(chosen)
    outcomes = _selftest.run(chosen)
    show(_by_operation(outcomes))

    labels = [label for outcome in outcomes for label in outcome.labels]
    if levels := sorted(set(re.findall(r"level=(\d+)", " ".join(labels)))):
        typer.echo(f"\nInstruction levels: {' '.join(levels)}")
    failed = [outcome for outcome in outcomes if outcome.faults]
    for outcome in failed[:_LISTED_FAULTS]:
        count = f" (and {len(outcome.faults) - 1} more)" if len(outcome.faults) > 1 else ""
        typer.echo(f"\nFAILED {outcome.operation}: {outcome.faults[0]}{count}")
    if failed:
        raise RuntimeError(f"the self-test failed in {len(failed)} of {len(outcomes)} kernels")
    typer.echo(f"\nPassed: {len(labels)} runs in {time.monotonic() - started:.1f} s.")


def _show_environment(device: torch.device) -> None:
    environment = _environment.describe(Harness(device, rounds=1))
    versions = environment["versions"]
    known = [name for name in ("python", "cuda", "driver") if name in versions]
    lines = [
        describe_build(),
        ", ".join([platform.platform(), *(f"{name} {versions[name]}" for name in known)]),
        f"Processor: {environment['host']['processor']}",
        f"Device: {environment['device']['name']}, {describe_resources(ng.device_info(device))}",
        "Settings: "
        + ", ".join(f"{name}={value!r}" for name, value in environment["settings"].items()),
    ]
    typer.echo("\n".join(lines))


def _by_operation(outcomes: Sequence[Outcome]) -> Table:
    grouped = defaultdict(list)
    for outcome in outcomes:
        grouped[outcome.operation].append(outcome)
    rows = []
    for operation, own in grouped.items():
        kernels = len({outcome.kernel for outcome in own})
        runs, faults = (
            sum(len(each.labels) for each in own),
            sum(len(each.faults) for each in own),
        )
        rows.append([operation, str(kernels), str(runs), str(faults)])
    return Table("Self-test", ["operation", "kernels", "runs", "faults"], rows)
