"""Turns an operator of `torch.ops.narrowgemm` into the function that the public API calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm._autograd import assign, depend, forbid_derivatives, is_transformed
from narrowgemm._errors import BY_STATUS
from narrowgemm._library import binding
from narrowgemm._log import deferred, raise_deferred
from narrowgemm._options import pack
from narrowgemm._overloads import (
    define_functional,
    keep_error_types,
    register_fake,
    register_negated_views,
)

_T = TypeVar("_T")


def widen_e8m0(scale: _T) -> _T | Tensor:
    """Turn `float8_e8m0fnu` scales into float32, which holds each exactly. All else stays."""
    if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
        return scale.float()
    return scale


def _eager_function(name: str, *, is_layer: bool = False) -> Callable[..., Any]:
    """The way round the dispatcher (src/torch/eager.cpp). It gives False or None if it declines."""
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
            BY_STATUS,
        )
        make = binding.ng_torch_eager_layer if is_layer else binding.ng_torch_eager_function
        function: Callable[..., Any] | None = make(name.encode(), hooks)
    except AttributeError:  # This torch or this build lacks a part; the dispatcher still serves.
        function = None
    return function or (lambda *arguments: None)


def is_eager() -> bool:
    """Whether neither the compiler nor a transform has to see a call."""
    return not (is_dynamo_compiling() or is_transformed())


def eager_layer(name: str) -> Callable[..., Tensor | None]:
    """Return the shortest way to a layer's operation, for use while `is_eager()`.

    It takes the arguments of `operation(name)`, with tokens of any leading dimensions and None for
    `out`. It returns a new result of the dtype of `x`, or None if it has declined the call.
    """
    eager = _eager_function(name, is_layer=True)

    def call(*arguments: Any) -> Tensor | None:
        out: Tensor | None = eager(*arguments)
        if deferred:
            raise_deferred()
        return out

    return call


def operation(name: str) -> Callable[..., None]:
    """Return a function that takes the operator's parameters up to `label`, all by position.

    An `Options` or None may follow them.
    """
    overload = getattr(torch.ops.narrowgemm, name).default
    parameters = list(enumerate(overload._schema.arguments))
    written = tuple(i for i, each in parameters if each.is_write)
    results = tuple(i for i, each in parameters if each.is_write and each.name != "workspace")
    fp8_scales = tuple(
        i for i, each in parameters if "fp8" in name and "scale" in each.name and not each.is_write
    )
    count = len(parameters) - 2  # All but `batch_invariant` and `options`.
    keep_error_types(overload)
    register_fake(overload)
    register_negated_views(overload)
    functional = define_functional(overload, results)
    eager = _eager_function(name)

    def dispatch(*given: Any) -> None:
        arguments = [widen_e8m0(x) if i in fp8_scales else x for i, x in enumerate(given[:count])]
        options = pack(given[count]) if len(given) > count else 0
        batch_invariant = torch.are_deterministic_algorithms_enabled()
        outputs = [arguments[i] for i in written if arguments[i] is not None]
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if is_transformed():
            with torch.no_grad():
                values = functional(*arguments, batch_invariant, options)
            values = [depend(x, tensors) for x in (values if len(results) > 1 else [values])]
            for i, value in zip(results, values, strict=True):
                if arguments[i] is not None:
                    assign(arguments[i], value)
        elif torch.is_grad_enabled() and (sources := [x for x in tensors if x.requires_grad]):
            with torch.no_grad():
                overload(*arguments, batch_invariant, options)
            for output in outputs:
                forbid_derivatives(output, sources)
        else:
            overload(*arguments, batch_invariant, options)
            if not torch.compiler.is_compiling():
                torch.autograd.graph.increment_version(outputs)

    def call(*arguments: Any) -> None:
        if is_dynamo_compiling():
            dispatch(*arguments)
            return
        # A dual tensor looks like a plain one, and a transform would wrap the workspace.
        if is_transformed() or not eager(*arguments):
            dispatch(*arguments)
        if deferred:
            raise_deferred()

    return call
