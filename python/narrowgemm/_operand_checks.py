"""Checks the parts of an operand, and gives each the one shape that the operand keeps."""

import math

import torch
from torch import Tensor

from narrowgemm._autograd import is_transformed
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import ALL, Format, scale_grid
from narrowgemm._leading import Shape
from narrowgemm._nvfp4 import as_bytes
from narrowgemm._nvfp4_layouts import check_layout, layout_code, scale_shape
from narrowgemm._operation import widen_e8m0

SHARD_STEP = 32
_LARGEST = torch.finfo(torch.float32).max


def require_tensor(name: str, value: object, beside: Tensor | None = None) -> None:
    """Refuse what is no tensor, or is on another device than `beside`."""
    if not isinstance(value, Tensor):
        raise InvalidArgumentError(f"{name} is a {type(value).__name__}; it should be a tensor")
    if beside is not None and value.device != beside.device:
        raise InvalidArgumentError(f"{name} is on {value.device}; it should be on {beside.device}")


def require_unused(format: str, **arguments: object) -> None:
    """Refuse any of these that is given."""
    for name, value in arguments.items():
        if value is not None:
            raise InvalidArgumentError(f'{name} is given; with "{format}" it should be None')


def check_shape(name: str, shape: Shape, format: str, row: Format) -> None:
    """Refuse elements that the format cannot hold."""
    is_blocked = row.extent[0] > 1
    if len(shape) < 1 + is_blocked:
        wanted = "[..., R, K]" if is_blocked else "[..., K]"
        raise InvalidArgumentError(
            f'{name} has shape {list(shape)}; in "{format}" it should be {wanted}'
        )
    if row.granularity is None and shape[-1] % row.extent[1]:
        raise InvalidArgumentError(
            f'{name} has K = {shape[-1]}; in "{format}" it should be a multiple of {row.extent[1]}'
        )


def checked_codes(codes: Tensor, format: str, row: Format) -> tuple[Tensor, Shape]:
    """Return the codes, and the shape of their elements."""
    require_tensor("codes", codes)
    codes = as_bytes(codes)
    if codes.dtype != row.dtype:
        raise InvalidArgumentError(
            f'codes has dtype {codes.dtype}; in "{format}" it should be {row.dtype}'
        )
    shape = (*codes.shape[:-1], codes.shape[-1] * row.packing) if codes.ndim else ()
    check_shape("codes", shape, format, row)
    return codes, shape


def checked_offset(offset: tuple[int, int], format: str, row: Format) -> tuple[int, int]:
    """Return where a shard starts within its first block of scales."""
    is_pair = isinstance(offset, (tuple, list)) and len(offset) == 2
    if not is_pair or any(not isinstance(x, int) or x < 0 or x % SHARD_STEP for x in offset):
        raise InvalidArgumentError(
            f"offset is {offset!r}; it should be two multiples of {SHARD_STEP}, from 0 up"
        )
    rows, columns = row.extent
    return offset[0] % (rows or 1), offset[1] % (columns or 1)


def checked_fp8_scale(
    scale: Tensor, shape: Shape, offset: tuple[int, int], format: str, row: Format
) -> Tensor:
    """Return float32, packed or byte scales with as many dimensions as the codes."""
    wanted, in_blocks = scale_grid(row, shape, offset), row.extent[1] != ALL
    scale = _as_exponents(scale, format) if row.scales == "e8m0" else widen_e8m0(scale)
    if scale.dtype == torch.int32 and in_blocks:
        wanted = (*wanted[:-1], (wanted[-1] + 3) // 4)
    elif scale.dtype != torch.float32 and row.scales != "e8m0":
        packed = ", or int32 of packed UE8M0" if in_blocks else ""
        raise InvalidArgumentError(
            f'scale has dtype {scale.dtype}; in "{format}" it should be float32 or '
            f"float8_e8m0fnu{packed}"
        )
    if tuple(scale.shape) == wanted:
        return scale
    if row.extent[0] == ALL and scale.numel() == 1:
        return scale.reshape(()).expand(wanted)
    if not in_blocks and tuple(scale.shape) == shape[: -2 if row.extent[0] == ALL else -1]:
        return scale.reshape(wanted)
    raise InvalidArgumentError(
        f'scale has shape {list(scale.shape)}; for {list(shape)} in "{format}" it should be '
        f"{list(wanted)}"
    )


def _require_dtype(name: str, tensor: Tensor, format: str, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise InvalidArgumentError(
            f'{name} has dtype {tensor.dtype}; it should be {wanted} in "{format}"'
        )


def _as_exponents(scale: Tensor, format: str) -> Tensor:
    _require_dtype("scale", scale, format, torch.float8_e8m0fnu, torch.uint8)
    return scale if scale.dtype == torch.uint8 else scale.view(torch.uint8)


def checked_group_size(group_size: int | None, k: int, row: Format) -> int:
    """Return INT4's size of a group, for which -1 is the whole row."""
    step = row.extent[1]
    size = k or step if group_size == -1 else group_size
    if type(size) is not int or size <= 0 or size % step or k % size:
        raise InvalidArgumentError(
            f"group_size is {group_size!r}; it should be a multiple of {step} that divides "
            f"K = {k}, or -1 for the whole row"
        )
    return size


def checked_4_bit_scale(
    scale: Tensor, shape: Shape, layout: str, block: int, format: str, row: Format
) -> Tensor:
    """Return a scale for each `block` of K, in the shape of their layout."""
    if row.scales == "e8m0":
        return _laid_out("scale", _as_exponents(scale, format), shape, layout, block)
    if row.scales == "float":
        _require_dtype("scale", scale, format, torch.bfloat16, torch.float16, torch.float32)
        return _laid_out("scale", scale, shape, layout, block)
    _require_dtype("scale", scale, format, torch.float8_e4m3fn, torch.uint8)
    scale = _laid_out("scale", scale, shape, layout, block)
    # In torch 2.11, vmap has no such view. The library takes either dtype.
    if scale.dtype == torch.uint8 and not is_transformed():
        return scale.resolve_neg().view(torch.float8_e4m3fn)
    return scale


def checked_zero_point(
    zero_point: Tensor, codes: Tensor, shape: Shape, layout: str, group_size: int
) -> Tensor:
    """Return INT4's zero points, likewise."""
    require_tensor("zero_point", zero_point, codes)
    _require_dtype("zero_point", zero_point, "int4", torch.uint8)
    return _laid_out("zero_point", zero_point, shape, layout, group_size)


def _laid_out(name: str, scale: Tensor, shape: Shape, layout: str, block: int) -> Tensor:
    layout_code("scale_layout", layout)
    check_layout(name, scale, layout)
    wanted, is_tiled = scale_shape(shape, layout, block, scale.itemsize), layout != "linear"
    # Tiles are bytes, which come flat or with a whole stack's rows in one dimension.
    is_merged = scale.ndim == 1 or (scale.ndim == 2 and scale.shape[1] == wanted[-1])
    fits = is_tiled and is_merged and scale.numel() == math.prod(wanted)
    if tuple(scale.shape) != wanted and not fits:
        raise InvalidArgumentError(
            f'{name} has shape {list(scale.shape)}; for {list(shape)} in the "{layout}" layout it '
            f"should be {list(wanted)}"
        )
    if not scale.is_contiguous() and (is_tiled or (scale.stride(-1) != 1 and wanted[-1] > 1)):
        raise InvalidArgumentError(
            f'{name} has strides {list(scale.stride())}; in the "{layout}" layout it should be '
            "contiguous"
        )
    return scale if tuple(scale.shape) == wanted else scale.view(wanted)


def checked_global_scale(global_scale: Tensor | float | None, beside: Tensor) -> Tensor:
    """Return one float32 element for each matrix of `beside`."""
    stack = tuple(beside.shape[:-2])
    if not isinstance(global_scale, Tensor):
        if not isinstance(global_scale, (int, float)) or not 0 < global_scale <= _LARGEST:
            raise InvalidArgumentError(
                f"global_scale is {global_scale!r}; it should be a tensor or a positive float32 "
                "number, by which the elements are divided"
            )
        return beside.new_full(stack, global_scale, dtype=torch.float32)
    require_tensor("global_scale", global_scale, beside)
    if global_scale.dtype == torch.float32:
        if tuple(global_scale.shape) == stack:
            return global_scale
        if global_scale.numel() == 1:
            return global_scale.reshape(()).expand(stack)
    each = f", or {list(stack)} with one for each matrix" if stack else ""
    raise InvalidArgumentError(
        f"global_scale has shape {list(global_scale.shape)} and dtype {global_scale.dtype}; it "
        f"should be one element of float32{each}"
    )
