"""The formats of a quantised operand, one row each."""

from typing import Literal, NamedTuple

import torch

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import Shape
from narrowgemm._quantize import Granularity

ALL = 0
PLAIN = "16-bit"  # Stands for a plain tensor wherever formats are compared.


class Format(NamedTuple):
    """How a matrix of R rows and K elements is stored."""

    code: int
    """The value of `ng_format`."""
    dtype: torch.dtype
    """Of the codes."""
    packing: int
    """The elements in one of that dtype."""
    extent: tuple[int, int]
    """The rows and the columns that share a scale, or `ALL`."""
    granularity: Granularity | None
    """Of FP8. Without one, the codes have 4 bits and the scales have a layout."""
    meets: tuple[str, ...]
    """The formats that `x` may have when `w` has this one."""
    scales: Literal["float32", "e4m3", "e8m0", "float"] = "float32"
    """With "e4m3" there is a global scale, and with "float" a size of group."""


_FP8 = torch.float8_e4m3fn
_BY_32 = ("fp8-group32", "mxfp8")
_UNBLOCKED = ("fp8-token", "fp8-channel", "fp8-tensor")

FORMATS = {
    "fp8-block": Format(3, _FP8, 1, (128, 128), "block", ("fp8-group",)),
    "fp8-group": Format(2, _FP8, 1, (1, 128), "group", ("fp8-group",)),
    "fp8-block32": Format(6, _FP8, 1, (32, 32), "block", _BY_32),
    "fp8-group32": Format(5, _FP8, 1, (1, 32), "group", _BY_32),
    "fp8-channel": Format(1, _FP8, 1, (1, ALL), "row", _UNBLOCKED),
    "fp8-token": Format(1, _FP8, 1, (1, ALL), "row", _UNBLOCKED),
    "fp8-tensor": Format(1, _FP8, 1, (ALL, ALL), "tensor", _UNBLOCKED),
    "nvfp4": Format(4, torch.uint8, 2, (1, 16), None, (PLAIN, "nvfp4"), "e4m3"),
    "mxfp4": Format(7, torch.uint8, 2, (1, 32), None, (PLAIN, "fp8-group", *_BY_32), "e8m0"),
    "int4": Format(8, torch.uint8, 2, (1, 32), None, (PLAIN,), "float"),
    "mxfp8": Format(5, _FP8, 1, (1, 32), "group", _BY_32, "e8m0"),
}


def find_format(name: str) -> Format:
    """Return a format's row, or refuse its name."""
    if not isinstance(name, str) or name not in FORMATS:
        raise InvalidArgumentError(f"format is {name!r}; it should be {either(tuple(FORMATS))}")
    return FORMATS[name]


def formats_that_meet(name: str) -> tuple[str, ...]:
    """What `x` may be when `w` is in this format, or is `PLAIN`."""
    return (PLAIN,) if name == PLAIN else FORMATS[name].meets


def either(names: tuple[str, ...]) -> str:
    """Word a choice of formats."""
    words = ["a 16-bit tensor" if name == PLAIN else f'"{name}"' for name in names]
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def scale_grid(row: Format, shape: Shape, offset: tuple[int, int]) -> Shape:
    """The shape of a scale for each block that `shape` touches. A vector has no rows."""
    sides = tuple(
        1 if row.extent[dim] == ALL else _blocks(shape[dim], offset[dim], row.extent[dim])
        for dim in (-2, -1)[-len(shape) :]
    )
    return (*shape[:-2], *sides)


def _blocks(size: int, start: int, extent: int) -> int:
    return 0 if start and size == 0 else (start + size + extent - 1) // extent
