"""Asks the planner which kernel a call gets, and why."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._library import CPlan, Visitor, binding
from narrowgemm._registry import Device, describe, kernels

_SHOWN_CANDIDATES = 8
_SHOWN_NAMES = 3


def _name(label: str) -> str:
    return label.partition(":")[0]


@dataclass(frozen=True)
class Candidate:
    """One way to run a call. `estimated_us` is 0 for a kernel without a cost model."""

    label: str
    estimated_us: float

    @property
    def kernel(self) -> str:
        """The label without its configuration."""
        return _name(self.label)


@dataclass(frozen=True)
class Explanation:
    """The planner's decision on a call.

    Attributes:
        label: The chosen kernel and configuration, as `kernel=` takes it. It is empty if there is
            nothing to compute.
        scratch_bytes: The temporary memory that the call takes.
        candidates: Every way to run the call, best first.
        refused: The reason, by name, of each of the operation's kernels that cannot run it.
    """

    label: str
    scratch_bytes: int
    candidates: tuple[Candidate, ...]
    refused: dict[str, str]

    @property
    def kernel(self) -> str:
        """The chosen kernel's name."""
        return _name(self.label)

    def __str__(self) -> str:
        if not self.label:
            return "nothing to compute"
        lines = [f"chosen: {self.label} ({self.scratch_bytes} bytes of scratch)", "candidates:"]
        for candidate in self.candidates[:_SHOWN_CANDIDATES]:
            estimate = f" (about {candidate.estimated_us:.1f} us)" if candidate.estimated_us else ""
            lines.append(f"  {candidate.label}{estimate}")
        if len(self.candidates) > _SHOWN_CANDIDATES:
            lines.append(f"  and {len(self.candidates) - _SHOWN_CANDIDATES} more")
        by_reason = defaultdict(list)
        for name, reason in self.refused.items():
            by_reason[reason].append(name)
        if by_reason:
            lines.append("refused:")
        for reason, names in by_reason.items():
            rest = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
            lines.append(f"  {', '.join(names[:_SHOWN_NAMES])}{rest}: {reason}")
        return "\n".join(lines)


@functools.cache
def _priorities() -> dict[str, int]:
    return {kernel.name: kernel.priority for kernel in kernels()}


def _plan_first_call(plan: CPlan, call: Callable[[], object]) -> bool:
    """Fill `plan` from the first operation that `call` reaches. Return whether it reached one."""
    binding.ng_torch_divert(plan)
    try:
        call()
    except RuntimeError:
        # The binding unwinds the call once it has the plan. A plan still waiting means a fault.
        if binding.ng_torch_divert(None) is not None:
            raise
        return True
    finally:
        binding.ng_torch_divert(None)
    return False


def explain(
    op: Callable[..., object], /, *args: Any, device: Device | None = None, **kwargs: Any
) -> Explanation:
    """Check and plan `op(*args, **kwargs)` without running it or writing anything.

    Args:
        op: Any operation, native or from `compat`. A function that makes several calls is stopped
            at its first.
        *args: Its arguments.
        device: Plan for this device or model of card ("h100"), and not for the tensors' own.
        **kwargs: Its keyword arguments.
    """
    candidates: list[Candidate] = []
    refused: dict[str, str] = {}

    def visit(context: object, label: bytes, estimated_us: float, refusal: bytes | None) -> None:
        if refusal is None:
            candidates.append(Candidate(label.decode(), estimated_us))
        else:
            refused[label.decode()] = refusal.decode()

    plan = CPlan(visit=Visitor(visit))
    if device is not None:
        plan.device = ctypes.pointer(describe(device))
    if not _plan_first_call(plan, lambda: op(*args, **kwargs)):
        raise InvalidArgumentError(f"op is {op!r}, which called no operation of narrowgemm")

    label = plan.label.decode()
    priority = _priorities()
    candidates.sort(key=lambda c: (c.label != label, -priority[c.kernel], c.estimated_us))
    return Explanation(label, plan.scratch_bytes, tuple(candidates), refused)
