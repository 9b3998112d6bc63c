"""What every module with quantised buffers shares."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._operation import widen_e8m0

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuantizedModule(torch.nn.Module):
    """Its buffers are codes and scales, which follow a change of device but not of dtype."""

    def _hold(self, **buffers: Tensor | None) -> None:
        for name, tensor in buffers.items():
            held = None if tensor is None else tensor.detach().resolve_neg().contiguous()
            self.register_buffer(name, held)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        own = {id(buffer) for buffer in self.buffers(recurse=False)}

        def spare_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            # `to`, `half` and the like cast floating-point tensors only.
            bits = tensor.view(_INTEGERS[tensor.element_size()])
            result = fn(bits)
            return tensor if result is bits else result.view(tensor.dtype)

        torch.nn.Module._apply(self, spare_dtype, recurse)
        return self


@functools.cache
def mixed(name: str, *bases: type) -> Any:
    """Return a class of these bases, whose instances can be copied and pickled."""

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return _new, (name, *bases), self.__getstate__()

    return type(name, bases, {"__reduce_ex__": reduce, "__module__": __name__})


def _new(name: str, *bases: type) -> Any:
    return object.__new__(mixed(name, *bases))


def require(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | str) -> None:
    """Refuse a tensor of another dtype or shape. A letter in `shape` stands for any size."""
    fits = tensor.ndim == len(shape) and all(
        isinstance(wanted, str) or size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if tensor.dtype != dtype or not fits:
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)} and dtype {tensor.dtype}; "
            f"it should be [{', '.join(map(str, shape))}], of {dtype}"
        )


def require_codes(key: str, given: Tensor, held: Tensor) -> None:
    """Refuse values that loading would round to the codes' dtype, as a wide model's would be."""
    if given.dtype == held.dtype or held.element_size() > 1 or given.is_meta:
        return
    if not torch.equal(given.to(held.dtype).to(given.dtype), given):
        raise InvalidArgumentError(
            f"{key} holds {given.dtype} values that are no {held.dtype} codes; load wide weights "
            "into the wide model, and then quantise that"
        )


def single(name: str, scale: Tensor | None) -> Tensor | None:
    """Return a float32 scale of one element with the shape `[1]`."""
    if scale is not None:
        scale = widen_e8m0(scale.reshape(1) if scale.numel() == 1 else scale)
        require(name, scale, torch.float32, 1)
    return scale


def ceil_div(a: int, b: int) -> int:
    """Divide, and round up."""
    return -(-a // b)
