"""What an operator needs beside its kernels: errors, fake tensors, negation, a functional form."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from narrowgemm._errors import BY_STATUS, InvalidArgumentError, UnsupportedError
from narrowgemm._library import binding

_library = torch.library.Library("narrowgemm", "FRAGMENT")


def _typed(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def call_typed(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except RuntimeError as error:
            status = binding.ng_torch_take_failure()
            if type(error) is not RuntimeError:
                raise
            if status != 0:
                raise BY_STATUS[status](str(error)) from None
            if "Declaration: narrowgemm::" in str(error):  # An argument does not fit the schema.
                raise InvalidArgumentError(str(error)) from None
            raise

    return call_typed


def keep_error_types(overload: Any) -> None:
    """Give the operator's errors their types back, which torch's stable ABI cannot carry.

    Compiled and exported graphs call the operator itself, so this wraps what the operator calls.
    """
    for operator in (overload, overload.overloadpacket):
        operator._op = _typed(operator._op)


def register_fake(overload: Any) -> None:
    """Let fake and meta tensors through, if all are on one device."""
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
                raise InvalidArgumentError(
                    f"{name} is on {device}; it should be on {expected}, as {first}"
                )

    torch.library.register_fake(overload, require_one_device)


def register_negated_views(overload: Any) -> None:
    """Resolve lazily negated tensors. torch's own fallback aborts on such an output."""
    parameters = overload._schema.arguments

    def on_copies(*arguments: Any) -> None:
        if any(isinstance(x, (FakeTensor, FunctionalTensor)) for x in arguments):
            # Inductor reads a graph's negated input without its sign.
            raise UnsupportedError(
                "a lazily negated tensor cannot be compiled or exported; call resolve_neg() on "
                "it first"
            )
        plain = [x.clone() if isinstance(x, Tensor) and x.is_neg() else x for x in arguments]
        overload(*plain)
        for parameter, given, copy in zip(parameters, arguments, plain, strict=False):
            if parameter.is_write and copy is not given:
                given.copy_(copy)

    _library.impl(overload, on_copies, "Negative")


def define_functional(overload: Any, results: tuple[int, ...]) -> Any:
    """Define an operator that returns new values for the arguments at `results`, and writes none.

    `torch.func` takes no custom operator that writes. A kernel for functionalisation on the
    operator itself would keep `torch.compile` from writing in place. An output that is left out
    gets an empty value.
    """
    name = "_functional_" + overload._schema.name.partition("::")[2]
    parameters = overload._schema.arguments

    def on_copies(*arguments: Any) -> Any:
        copies = [
            each.clone() if parameter.is_write and each is not None else each
            for parameter, each in zip(parameters, arguments, strict=True)
        ]
        overload(*copies)
        values = [copies[0].new_empty(0) if copies[i] is None else copies[i] for i in results]
        return values[0] if len(values) == 1 else tuple(values)

    inputs = ", ".join(
        f"{each.type.getElementType()}? {each.name}"
        if isinstance(each.type, torch.OptionalType)
        else f"{each.type} {each.name}"
        for each in parameters
    )
    _library.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * len(results))})")
    _library.impl(name, on_copies, "CompositeExplicitAutograd")
    return getattr(torch.ops.narrowgemm, name).default
