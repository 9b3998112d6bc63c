"""A quantised matrix, or a stack of them, as one object."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from narrowgemm import _nibbles
from narrowgemm import _operand_checks as checks
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import ALL, FORMATS, find_format
from narrowgemm._nvfp4 import convert_nvfp4_scales, dequantize_nvfp4
from narrowgemm._nvfp4_layouts import BLOCK, ScaleLayout, note_layout
from narrowgemm._quantize import dequantize_fp8, values_dtype

_KERNEL_STEP = 64  # Kernels take a shard that starts at a multiple of this.


class Description(NamedTuple):
    """All of an operand but its tensors."""

    format: str
    scale_layout: ScaleLayout | None = None
    offset: tuple[int, int] = (0, 0)
    group_size: int | None = None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Operand:
    """Quantised elements `[..., R, K]`, which mean `(code - zero_point) * scale / global_scale`.

    `quantize` makes one from values. This constructor wraps tensors that are already quantised, and
    shares their memory; only the `float8_e8m0fnu` scales of an "fp8-" format are copied, to
    float32.

    Args:
        codes: `float8_e4m3fn`, or in a 4-bit format `[..., R, K / 2]` bytes with even k in the low
            nibble. INT4's codes are unsigned.
        scale: One for each block of the format. Those of "mxfp4" and "mxfp8" are `float8_e8m0fnu`
            or its bytes, and those of "int4" are bfloat16, float16 or float32.
        format: As for `quantize`.
        global_scale: NVFP4 needs it: a number, or float32 with one element or one for each matrix.
        scale_layout: The 4-bit formats need it: "linear" as in checkpoints, "128x4" or "8x4".
        group_size: INT4 needs it: a multiple of 32 that divides K, or -1 for the whole row.
        zero_point: For INT4: uint8, one from 0 to 15 for each scale, in its layout. None is 8.
        offset: Where a shard of block-scaled FP8 weights starts in N and K of the whole, in
            multiples of 32. `scale` has the blocks that the shard touches. Unless they are
            multiples of 64, the scales are repeated for blocks of 32, and the format says so.

    Raises:
        InvalidArgumentError: The parts do not fit one another.
    """

    codes: Tensor
    scale: Tensor
    format: str
    global_scale: Tensor | None
    scale_layout: ScaleLayout | None
    offset: tuple[int, int]
    group_size: int | None = None
    zero_point: Tensor | None = None

    def __init__(
        self,
        codes: Tensor,
        scale: Tensor,
        format: str,
        *,
        global_scale: Tensor | float | None = None,
        scale_layout: ScaleLayout | None = None,
        offset: tuple[int, int] = (0, 0),
        group_size: int | None = None,
        zero_point: Tensor | None = None,
    ) -> None:
        row = find_format(format)
        codes, shape = checks.checked_codes(codes, format, row)
        checks.require_tensor("scale", scale, codes)
        offset, third = checks.checked_offset(offset, format, row), None
        if row.scales == "float":
            group_size = checks.checked_group_size(group_size, shape[-1], row)
        else:
            checks.require_unused(format, group_size=group_size, zero_point=zero_point)
        if row.granularity is None:
            block, layout = group_size or row.extent[1], cast(str, scale_layout)
            scale = checks.checked_4_bit_scale(scale, shape, layout, block, format, row)
            if zero_point is not None:
                third = checks.checked_zero_point(zero_point, codes, shape, layout, block)
        else:
            checks.require_unused(format, scale_layout=scale_layout)
            scale = checks.checked_fp8_scale(scale, shape, offset, format, row)
        if row.scales == "e4m3":
            third = checks.checked_global_scale(global_scale, codes)
        else:
            checks.require_unused(format, global_scale=global_scale)
        _fill(self, Description(format, scale_layout, offset, group_size), codes, scale, third)
        if any(start % _KERNEL_STEP for start in offset):
            _fill(self, Description(f"{format}32"), codes, _scales_by_step(self, checks.SHARD_STEP))

    @property
    def shape(self) -> torch.Size:
        """Of the elements, however they are packed."""
        *leading, columns = self.codes.shape
        return torch.Size([*leading, columns * FORMATS[self.format].packing])

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        """Where all of its tensors are."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The size of its codes and scales."""
        return sum(tensor.nbytes for tensor in tensors_of(self))

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Operand":
        """Return it on another device. Nothing is ever cast."""
        if not isinstance(device, (torch.device, str, int)):
            raise InvalidArgumentError(
                f"device is a {type(device).__name__}; it should be a device, since an operand "
                "is never cast. dequantize() gives its values"
            )
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def to_layout(self, scale_layout: ScaleLayout) -> "Operand":
        """Return it with a 4-bit format's scales in this layout. The codes are shared."""
        if self.scale_layout is None:
            checks.require_unused(self.format, scale_layout=scale_layout)
        if self.scale_layout is None or self.scale_layout == scale_layout:
            return self
        scale = _in_layout(self, self.scale, scale_layout)
        third = self.global_scale
        if self.zero_point is not None:
            third = _in_layout(self, self.zero_point, scale_layout)
        description = Description(self.format, scale_layout, self.offset, self.group_size)
        return assemble(description, self.codes, scale, third)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return its values as a new tensor of float32, bfloat16 or float16."""
        granularity, codes = FORMATS[self.format].granularity, self.codes
        if granularity is None and self.global_scale is None:
            return _widen_nibbles(self.to_layout("linear")).to(values_dtype(None, dtype))
        if granularity is None:
            assert self.global_scale is not None and self.scale_layout is not None
            divisor = for_each_row(self.global_scale, codes)
            layout = self.scale_layout
            return dequantize_nvfp4(codes, self.scale, divisor, layout=layout, out_dtype=dtype)
        if granularity in ("row", "tensor"):
            scale = self.scale.expand(*codes.shape[:-1], 1)
            return dequantize_fp8(codes, scale, "row", out_dtype=dtype)
        size = min(_KERNEL_STEP, FORMATS[self.format].extent[1])
        scale = _scales_by_step(self, size)
        return dequantize_fp8(codes, scale, granularity, block_size=size, out_dtype=dtype)

    @staticmethod
    def stack(operands: Iterable["Operand"]) -> "Operand":
        """Copy matrices of one kind, such as a layer's experts, into a new first dimension."""
        parts = list(operands)
        if not parts or not all(isinstance(part, Operand) and part.ndim > 1 for part in parts):
            raise InvalidArgumentError("operands should be one or more Operands of [..., R, K]")
        first = parts[0]
        for index, part in enumerate(parts):
            if _kind(part) != _kind(first):
                raise InvalidArgumentError(
                    f"operands[{index}] is {part!r}, with {part.scale.dtype} scales; it should be "
                    f"like the first, {first!r}, with {first.scale.dtype} scales"
                )
        stacks = [
            torch.stack([_bits(tensor) for tensor in like]).view(like[0].dtype)
            for like in zip(*[tensors_of(part) for part in parts], strict=True)
        ]
        return assemble(describe(first), *stacks)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> "Operand":
        """Choose matrices along the first dimension of a stack, as indexing a tensor does."""
        is_simple = isinstance(index, (int, slice, list))
        if self.ndim < 3 or not (is_simple or (isinstance(index, Tensor) and index.ndim <= 1)):
            raise InvalidArgumentError(
                f"{self!r} is indexed by {type(index).__name__}; only a stack of matrices can "
                "be, along its first dimension"
            )
        codes, *scales = (_bits(x)[index].view(x.dtype) for x in tensors_of(self))
        if self.scale_layout not in (None, "linear"):
            scales = [each.contiguous() for each in scales]
        return assemble(describe(self), codes, *scales)

    def __repr__(self) -> str:
        if not isinstance(self.codes, Tensor):  # A pytree may hold any leaves.
            return f"Operand({self.format!r}, {tensors_of(self)})"
        layout = f", scale_layout={self.scale_layout!r}" if self.scale_layout else ""
        offset = f", offset={self.offset}" if any(self.offset) else ""
        place = f"device={str(self.device)!r}"
        if self.group_size:
            layout += f", group_size={self.group_size}, symmetric={self.zero_point is None}"
        return f"Operand({self.format!r}, shape={list(self.shape)}{layout}{offset}, {place})"

    # torch cannot unpickle a tensor of float8.
    def __getstate__(self) -> tuple[tuple[Any, ...], list[tuple[Tensor, torch.dtype]]]:
        return tuple(describe(self)), [(_bits(tensor), tensor.dtype) for tensor in tensors_of(self)]

    def __setstate__(self, state: tuple[tuple[Any, ...], list[tuple[Tensor, torch.dtype]]]) -> None:
        _fill(self, Description(*state[0]), *(tensor.view(dtype) for tensor, dtype in state[1]))


def describe(operand: Operand) -> Description:
    """All of an operand but its tensors."""
    return Description(operand.format, operand.scale_layout, operand.offset, operand.group_size)


def assemble(
    description: Description, codes: Tensor, scale: Tensor, third: Tensor | None = None
) -> Operand:
    """Make an operand without the checks, from what `describe` and `tensors_of` give."""
    operand = object.__new__(Operand)
    _fill(operand, description, codes, scale, third)
    return operand


def map_tensors(operand: Operand, function: Callable[[Tensor], Tensor]) -> Operand:
    """Apply a function that keeps the parts fit for one another."""
    return assemble(describe(operand), *[function(tensor) for tensor in tensors_of(operand)])


def for_each_row(global_scale: Tensor, matrices: Tensor) -> Tensor:
    """Global scales as the NVFP4 quantisers take them."""
    if matrices.ndim <= 2:
        return global_scale
    return global_scale.unsqueeze(-1).expand(matrices.shape[:-1])


def _fill(
    operand: Operand,
    description: Description,
    codes: Tensor,
    scale: Tensor,
    third: Tensor | None = None,
) -> None:
    object.__setattr__(operand, "codes", codes)
    object.__setattr__(operand, "scale", scale)
    object.__setattr__(operand, "format", description[0])
    if description[0] == "int4":
        object.__setattr__(operand, "group_size", description[3])
        object.__setattr__(operand, "zero_point", third)
        third = None
    object.__setattr__(operand, "global_scale", third)
    object.__setattr__(operand, "scale_layout", description[1])
    object.__setattr__(operand, "offset", description[2])


def _names(operand: Operand) -> tuple[str, ...]:
    if operand.zero_point is not None:
        return "codes", "scale", "zero_point"
    return ("codes", "scale", "global_scale") if operand.format == "nvfp4" else ("codes", "scale")


def tensors_of(operand: Operand) -> list[Any]:
    """The codes, the scales, and any global scale or zero points."""
    return [getattr(operand, name) for name in _names(operand)]


def _in_layout(operand: Operand, scale: Tensor, layout: ScaleLayout) -> Tensor:
    """A layout orders bytes, so NVFP4's converter serves scales of any size."""
    assert operand.scale_layout is not None
    if operand.format == "nvfp4":
        return convert_nvfp4_scales(scale, operand.shape, operand.scale_layout, layout)
    *leading, k = operand.shape
    row_bytes = k // (operand.group_size or _nibbles.MX_BLOCK) * scale.itemsize
    # A dimension of one element may have any stride, which a view of another dtype refuses.
    source = scale.detach().unsqueeze(-1).view(torch.uint8).flatten(-2)
    moved = convert_nvfp4_scales(
        source, (*leading, BLOCK * row_bytes), operand.scale_layout, layout
    )
    return note_layout(moved.view(scale.dtype) if k else moved.to(scale.dtype), layout)


def _widen_nibbles(linear: Operand) -> Tensor:
    if linear.group_size is None:
        return _nibbles.dequantize_mxfp4(linear.codes, linear.scale)
    return _nibbles.dequantize_int4(
        linear.codes, linear.scale, linear.zero_point, linear.group_size
    )


def _kind(operand: Operand) -> tuple[object, ...]:
    dtypes = [tensor.dtype for tensor in tensors_of(operand)]
    return describe(operand), operand.shape, operand.device, dtypes


def _bits(tensor: Tensor) -> Tensor:
    """Few of torch's functions take float8."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _scales_by_step(operand: Operand, step: int) -> Tensor:
    """Block-scaled FP8's scales for blocks of `step`, which a shard never starts inside."""
    scale = operand.scale
    if scale.dtype == torch.uint8:
        scale = _nibbles.powers_of_two(scale)
    elif scale.dtype == torch.int32:
        scale = scale.flatten().view(torch.float8_e8m0fnu).float().view(*scale.shape[:-1], -1)
    for dim in (-2, -1):
        extent = FORMATS[operand.format].extent[dim]
        if extent not in (1, ALL):
            start, count = operand.offset[dim] // step, (operand.shape[dim] + step - 1) // step
            places = torch.arange(start, start + count, device=scale.device) // (extent // step)
            scale = scale.index_select(dim, places)
    return scale


def _load_description(text: str) -> Description:
    format, scale_layout, offset, *rest = json.loads(text)
    return Description(format, scale_layout, tuple(offset), *rest)


pytree.register_pytree_node(
    Operand,
    lambda operand: (tensors_of(operand), describe(operand)),
    lambda tensors, description: assemble(description, *tensors),
    serialized_type_name="narrowgemm.Operand",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_load_description,
    flatten_with_keys_fn=lambda operand: (
        [(pytree.GetAttrKey(name), getattr(operand, name)) for name in _names(operand)],
        describe(operand),
    ),
)
torch.serialization.add_safe_globals([Operand])
