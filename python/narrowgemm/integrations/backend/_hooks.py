"""Checks that an engine still has all that its adapter relies on."""

import inspect
import os
import pkgutil
from collections.abc import Iterable, Mapping

from narrowgemm.integrations import _environment, _report


def _fault(target: str, members: Iterable[str]) -> str | None:
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:  # An engine's module may fail in any way as it loads.
        return f"{target} is gone ({type(error).__name__})"
    if inspect.isclass(found) or inspect.ismodule(found):
        fields = getattr(found, "__dataclass_fields__", ())
        lost = [name for name in members if not hasattr(found, name) and name not in fields]
    else:
        lost = [name for name in members if name not in inspect.signature(found).parameters]
    return f"{target} has no {', '.join(lost)}" if lost else None


def first_fault(hooks: Mapping[str, Iterable[str]]) -> str | None:
    """What has moved, if anything has. `hooks` is as for `hooks_are_in_place`."""
    return next(filter(None, (_fault(*hook) for hook in hooks.items())), None)


def stand_aside(engine: str, fault: str) -> None:
    """Leave the engine as it is, here and in the processes that it starts, which say no more."""
    _report.logger().warning("%s keeps all its layers, because %s", engine, fault)
    os.environ[_environment.STOOD_ASIDE] = "1"


def hooks_are_in_place(engine: str, hooks: Mapping[str, Iterable[str]]) -> bool:
    """Check every hook, and warn in one line if any has moved. Call this before changing anything.

    Args:
        engine: Its name and release.
        hooks: For each "module:name", the parameters that a function must have, or the members
            that a class or a module must.
    """
    if _environment.has_stood_aside():
        return False
    fault = first_fault(hooks)
    if fault is not None:
        stand_aside(engine, fault)
    return fault is None
