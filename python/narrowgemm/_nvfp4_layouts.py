"""The layouts of the 4-bit formats' scales: their shapes, and which one a tensor was written in."""

import math
from collections.abc import Mapping
from typing import Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._leading import Shape, require_apart

ScaleLayout = Literal["128x4", "8x4", "linear"]

BLOCK = 16
_CODES = {"128x4": 0, "8x4": 1, "linear": 2}  # The values of ng_scale_layout.
_TILE_ROWS = {"128x4": 128, "8x4": 8}

# Where no padding is needed, all layouts have one shape. So scales carry theirs in an attribute.
_NOTE = "_nvfp4_layout"


def layout_code(name: str, layout: str) -> int:
    """Check a layout, and return its number in the C API."""
    if layout not in _CODES:
        raise InvalidArgumentError(f'{name} is {layout!r}; it should be "128x4", "8x4" or "linear"')
    return _CODES[layout]


def scale_shape(shape: Shape, layout: str, block: int = BLOCK, itemsize: int = 1) -> Shape:
    """For elements of `shape`. A vector is a matrix of one row, and a tile is 4 bytes wide."""
    blocks, width = shape[-1] // block, 4 // itemsize
    if layout == "linear":
        return (*shape[:-1], blocks)
    tile, rows = _TILE_ROWS[layout], shape[-2] if len(shape) > 1 else 1
    return (*shape[:-2], (rows + tile - 1) // tile * tile, (blocks + width - 1) // width * width)


def _version(scale: Tensor) -> int:
    return 0 if scale.is_inference() else scale._version


def note_layout(scale: Tensor, layout: str) -> Tensor:
    """Mark scales that have just been written, and return them."""
    if not is_dynamo_compiling():
        setattr(scale, _NOTE, (layout, _version(scale)))
    return scale


def check_layout(name: str, scale: Tensor, layout: str) -> None:
    """Refuse scales, or a view of them, that we wrote in another layout and that are unchanged."""
    if is_dynamo_compiling():
        return
    note = getattr(scale, _NOTE, None) or getattr(getattr(scale, "_base", None), _NOTE, None)
    if note is not None and note[0] != layout and note[1] == _version(scale):
        raise InvalidArgumentError(
            f'{name} was written in the "{note[0]}" layout, and would be read in the "{layout}" '
            "one; name the same layout in both calls, or use convert_nvfp4_scales"
        )


def scale_target(
    name: str, out: Tensor, shape: Shape, layout: str, others: Mapping[str, object]
) -> Tensor:
    """Return `out`, or a copy with strides that the library takes, for `deliver_scales`."""
    wanted = scale_shape(shape, layout)
    flat = layout != "linear" and out.shape == (math.prod(wanted),)
    if out.shape != wanted and not flat:
        raise InvalidArgumentError(
            f"{name} has shape {list(out.shape)}; in the {layout} layout it should be "
            f"{list(wanted)}"
        )
    if out.is_contiguous() or (layout == "linear" and out.stride(-1) == 1):
        return out
    require_apart(name, out, others)
    return out.contiguous()


def deliver_scales(target: Tensor, out: Tensor, layout: str) -> Tensor:
    """Return `out`, with what has been written to its `scale_target`."""
    return note_layout(out if target is out else out.copy_(target), layout)
