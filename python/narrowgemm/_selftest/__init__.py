"""Runs every kernel that a device supports against a reference written in torch."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

import narrowgemm as ng
from narrowgemm._selftest import _experts, _gated, _lora, _products, _quantizers, _steps
from narrowgemm._selftest._case import Case
from narrowgemm.bench._harness import spoil, summarise


@dataclass
class Outcome:
    """What became of one kernel in one of its operations."""

    operation: str
    kernel: str
    labels: list[str] = field(default_factory=list)
    """One for each run."""
    faults: list[str] = field(default_factory=list)


def cases(device: torch.device) -> Iterator[Case]:
    """Return every case, with its operands on `device`."""
    for module in (_gated, _products, _quantizers, _steps, _experts, _lora):
        yield from module.cases(device)


def supported(device: torch.device | str) -> list[ng.KernelInfo]:
    """Return the kernels that are meant for a device or a model of card."""
    capability = ng.device_info(device).capability
    return [k for k in ng.kernels() if k.min_capability <= capability <= k.max_capability]


def labels_of(case: Case, kernel: str, device: torch.device | str) -> list[str]:
    """Return the configurations to try, which are none if the kernel refuses the case."""
    if not kernel.startswith(case.kernels):
        return []
    try:
        labels = [each.label for each in ng.explain(case.run, kernel, device=device).candidates]
    except RuntimeError as error:
        if "which cannot run this call" in str(error):
            return []
        raise
    if str(device) == "cpu":
        return labels
    # A GPU kernel has dozens, which share their code.
    return list(dict.fromkeys(labels[at] for at in (0, len(labels) // 2, -1)))


def lacks_code(case: Case, kernel: str, device: torch.device | str) -> bool:
    """Whether the build's architectures keep a kernel off a device, which is no fault."""
    try:
        ng.explain(case.run, kernel, device=device)
    except RuntimeError as error:
        return "which cannot run this call: this build" in str(error)
    return False


def _attempt(case: Case, label: str | None, outcome: Outcome) -> None:
    try:
        outputs = case.run(label)
        fault = case.check([output.cpu() for output in outputs])
        # The next run's outputs may be given the same memory.
        spoil(outputs)
    except RuntimeError as error:
        fault = summarise(error)
    outcome.labels.append(label or outcome.kernel)
    if fault is not None:
        outcome.faults.append(f"{outcome.labels[-1]}, {case.name}: {fault}")


@contextlib.contextmanager
def _unrestricted() -> Iterator[None]:
    """Lift the settings that rule kernels out."""
    lifted = ng.configure(num_sms=0, batch_invariant=False, allow_fast_accumulation=True, kernel="")
    with lifted, warnings.catch_warnings():
        warnings.simplefilter("ignore", ng.PerformanceWarning)
        yield


@contextlib.contextmanager
def _threads_for(device: torch.device) -> Iterator[None]:
    """Keep to one thread, unless the CPU's threads are under test.

    The references are thousands of small steps, each of which would wait for its slowest thread.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(before if device.type == "cpu" else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(device: torch.device) -> list[Outcome]:
    """Return an outcome for each operation of each kernel. To have met no case is a fault."""
    outcomes = [
        Outcome(operation, kernel.name)
        for kernel in supported(device)
        for operation in kernel.operations
        if kernel.built
    ]
    with _unrestricted(), _threads_for(device):
        # All operands exist before the first run, since a GPU that has faulted can make no more.
        every_case = list(cases(device))
        examples = {case.operation: case for case in every_case}
        outcomes = [
            o
            for o in outcomes
            if o.operation not in examples
            or not lacks_code(examples[o.operation], o.kernel, device)
        ]
        for case in every_case:
            if not case.forceable:
                outcomes.append(Outcome(case.operation, "the planner's choice"))
                _attempt(case, None, outcomes[-1])
                continue
            for outcome in outcomes:
                if outcome.operation == case.operation:
                    for label in labels_of(case, outcome.kernel, device):
                        _attempt(case, label, outcome)
    for outcome in outcomes:
        if not outcome.labels:
            outcome.faults.append(f"{outcome.kernel}: no case of the self-test reaches it")
    return outcomes
