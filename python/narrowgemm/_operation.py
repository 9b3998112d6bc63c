"""Turns an operator of `torch.ops.narrowgemm` into the function that the public API calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm._autograd import forbid_backward
from narrowgemm._library import binding
from narrowgemm._log import deferred, raise_deferred


def _eager_function(name: str) -> Callable[..., bool]:
    """The way round the dispatcher (src/torch/eager.cpp), which returns whether it ran the call."""
    try:
        hooks = (
            Tensor.__dlpack_c_exchange_api__,
            Tensor,
            torch.nn.Parameter,
            Tensor.is_neg,
            "requires_grad",
            torch.is_grad_enabled,
            torch._C._get_deterministic_algorithms,
            torch._C._increment_version,
            (
                torch._C._len_torch_dispatch_stack,
                torch._C._is_torch_function_mode_enabled,
                torch._C._is_tracing,
            ),
        )
        function: Callable[..., bool] | None = binding.ng_torch_eager_function(name.encode(), hooks)
    except AttributeError:  # This torch or this build lacks a part; the dispatcher still serves.
        function = None
    return function or (lambda *arguments: False)


def _register_fake(overload: Any) -> None:
    names = [argument.name for argument in overload._schema.arguments]

    # One meta tensor among real ones selects this implementation, which would compute nothing.
    def require_one_device(*arguments: object) -> None:
        devices = [
            (name, value.device)
            for name, value in zip(names, arguments, strict=False)
            if isinstance(value, Tensor)
        ]
        first, expected = devices[0]
        for name, device in devices:
            if device != expected:
                raise RuntimeError(f"{name} is on {device}; it should be on {expected}, as {first}")

    torch.library.register_fake(overload, require_one_device)


def operation(name: str) -> Callable[..., None]:
    """Return a function that takes the operator's parameters up to `label`, all by position."""
    overload = getattr(torch.ops.narrowgemm, name).default
    _register_fake(overload)
    eager = _eager_function(name)
    written = tuple(i for i, argument in enumerate(overload._schema.arguments) if argument.is_write)

    def dispatch(*arguments: Any) -> None:
        batch_invariant = torch.are_deterministic_algorithms_enabled()
        outputs = [arguments[i] for i in written if arguments[i] is not None]
        sources = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
        if sources and torch.is_grad_enabled():
            with torch.no_grad():
                overload(*arguments, batch_invariant)
            for output in outputs:
                forbid_backward(output, sources)
        else:
            overload(*arguments, batch_invariant)
            if not torch.compiler.is_compiling():
                torch.autograd.graph.increment_version(outputs)

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling():
            dispatch(*arguments)
            return
        if not eager(*arguments):
            dispatch(*arguments)
        if deferred:
            raise_deferred()

    return call
