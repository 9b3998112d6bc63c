"""One call of the self-test, and what its cases are made with."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowgemm._checker import Reference
from narrowgemm._operand import Operand

Check = Callable[[Sequence[Tensor]], str | None]


@dataclass(frozen=True)
class Case:
    """A call that any kernel of `operation` may take or refuse."""

    operation: str
    name: str
    run: Callable[[str | None], Sequence[Tensor]]
    """Makes the call with a forced kernel, and returns new outputs."""
    check: Check
    """Is given those on the CPU, and says what is wrong with them, if anything."""
    forceable: bool = True
    """False for an operation that is made of several kernels."""
    kernels: str = ""
    """It is only for those whose names start so."""


def bind(
    device: torch.device, function: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Callable[[str | None], Sequence[Tensor]]:
    """Move a call's tensors to the device, and leave only its kernel open."""

    def moved(value: object) -> object:
        return value.to(device) if isinstance(value, (Tensor, Operand)) else value

    call = functools.partial(
        function, *map(moved, arguments), **{name: moved(each) for name, each in keywords.items()}
    )

    def run(kernel: str | None) -> Sequence[Tensor]:
        result = call(kernel=kernel)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    return run


def gaussian(*shape: int, seed: int = 0) -> Tensor:
    """Return the same FP32 values on every call, and other ones for another shape or seed."""
    random = torch.Generator().manual_seed(hash((seed, *shape)) % 2**31)
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")


def tile_scales(linear: Tensor) -> Tensor:
    """Return NVFP4 scales [..., rows, columns] in the 128x4 layout."""
    rows, columns = linear.shape[-2:]
    padded = torch.nn.functional.pad(linear, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape)


def within_bound(reference: Reference, sum_error: float) -> Check:
    """Return the check of a product."""

    def check(outputs: Sequence[Tensor]) -> str | None:
        verdict = reference.check(outputs[0], sum_error)
        return None if verdict.passed else str(verdict)

    return check


def equal_to(*expected: Tensor) -> Check:
    """Return the check of outputs whose every value is defined."""

    def check(outputs: Sequence[Tensor]) -> str | None:
        for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
            wrong = (output.double() != wanted.double().reshape(output.shape)).nonzero()
            if len(wrong):
                count = f"{len(wrong)} of {output.numel()} elements"
                return f"{count} of output {index} are wrong; first at {wrong[0].tolist()}"
        return None

    return check
