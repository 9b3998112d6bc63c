"""Decides whether a call runs on our kernels, or on the function that we took it from."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm._errors import REFUSALS
from narrowgemm._registry import device_info, kernels
from narrowgemm._settings import configure, settings
from narrowgemm.integrations import _environment, _report

Function = Callable[..., Any]


def is_tuned(capability: int) -> bool:
    """Whether this build has kernels written for cards of a capability, such as 90."""
    return capability > 0 and any(
        kernel.built
        and "portable" not in kernel.tags
        and kernel.min_capability <= capability <= kernel.max_capability
        for kernel in kernels("fp8_block_gemm")
    )


def become_batch_invariant(cause: str) -> None:
    """Turn batch-invariant mode on, for good."""
    if not settings().batch_invariant:
        configure(batch_invariant=True)
        _report.logger().info("batch-invariant mode is on, because of %s", cause)


_is_ours: dict[tuple[str, torch.device, bool], bool] = {}
_given_back: set[str] = set()


def give_back(*names: str) -> None:
    """Leave all later calls of these functions to their originals, where they have one."""
    _given_back.update(names)


def _decide(name: str, device: torch.device, has_original: bool) -> bool:
    if has_original and _environment.has_stood_aside():
        return False
    # As late as a function's first call, because engines set these while they start.
    if cause := _environment.deterministic_setting():
        become_batch_invariant(cause)
    if not has_original or _environment.is_forced():
        return True
    try:
        if is_tuned(device_info(device).capability):
            return True
        reason = "it has no tuned kernels, and --force is not given"
    except REFUSALS as error:
        reason = str(error)
    _report.handed_back(name, f"all calls on {device}", reason)
    return False


def takes(name: str, device: torch.device, has_original: bool) -> bool:
    """Whether we try the calls of `name` on `device`."""
    if has_original and name in _given_back:
        return False
    key = (name, device, has_original)
    if key not in _is_ours:
        _is_ours[key] = _decide(name, device, has_original)
    return _is_ours[key]


def _take_in_graph(name: str, device: torch.device, has_original: bool) -> bool:
    taken = takes(name, device, has_original)
    if taken:
        _report.served(name)
    return taken


# The compiler runs this as it traces, and keeps only the answer.
_take_in_graph = torch.compiler.assume_constant_result(_take_in_graph)


def device_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    """The device of a call's first tensor."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value.device
    return torch.device("cpu")


def refusal_test(ours: Function) -> Callable[[Exception, tuple[Any, ...], dict[str, Any]], bool]:
    """Return a function of `(error, args, kwargs)`: whether `ours` refused that call.

    It has then written nothing. After a failed launch or allocation, the original would only hide
    the fault, or add to an output that is half written.
    """
    parameters = inspect.signature(ours).parameters.values()
    names = frozenset(each.name for each in parameters)
    positions = sum(each.kind != each.KEYWORD_ONLY for each in parameters)

    def is_refusal(error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if isinstance(error, TypeError):
            return len(args) > positions or any(name not in names for name in kwargs)
        return isinstance(error, REFUSALS)

    return is_refusal


def hook(name: str, ours: Function, suits: Callable[..., bool] | None = None) -> Function:
    """Return a function of `(original, *args, **kwargs)` that prefers `ours` to `original`.

    Without an original, every call is ours and errors pass through. `suits` sees the arguments, and
    keeps calls from us: those that the original runs faster, and those that the library would
    refuse only when a compiled graph runs, which is too late to hand them back.
    """
    is_refusal = refusal_test(ours)

    def around(original: Function | None, /, *args: Any, **kwargs: Any) -> Any:
        device, has_original = device_of(args, kwargs), original is not None
        if original is not None and suits is not None and not suits(*args, **kwargs):
            return original(*args, **kwargs)
        compiling = is_dynamo_compiling()
        if (_take_in_graph if compiling else takes)(name, device, has_original):
            try:
                result = ours(*args, **kwargs)
            except Exception as error:
                if original is None or not is_refusal(error, args, kwargs):
                    raise
                if not compiling:
                    _report.handed_back(name, "calls outside our scope", error)
            else:
                if not compiling:
                    _report.served(name)
                return result
        assert original is not None
        return original(*args, **kwargs)

    return around
