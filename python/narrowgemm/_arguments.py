"""What the calls that take an `Operand` or a plain tensor need to know of either."""

from typing import Any

from torch import Tensor

from narrowgemm._autocast import autocast
from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import FORMATS, PLAIN
from narrowgemm._nvfp4_layouts import layout_code
from narrowgemm._operand import Operand


def autocast_plain(operand: Operand | Tensor) -> Operand | Tensor:
    """Cast a tensor if autocast is on for its device. An `Operand` stays."""
    return autocast(operand) if isinstance(operand, Tensor) else operand


def format_of(name: str, operand: object) -> str:
    """Return the format's name, or `PLAIN`. Refuse anything else."""
    if isinstance(operand, Operand):
        return operand.format
    if not isinstance(operand, Tensor):
        raise InvalidArgumentError(
            f"{name} is a {type(operand).__name__}; it should be an Operand or a tensor"
        )
    return PLAIN


def word(operand: Operand | Tensor) -> str:
    """How a message calls the format."""
    return f'"{operand.format}"' if isinstance(operand, Operand) else str(operand.dtype)


def members(operand: Operand | Tensor) -> tuple[Any, ...]:
    """The members of `ng_operand`."""
    if not isinstance(operand, Operand):
        return operand, None, None, 0, 0, 0, 0, None, 0
    layout = layout_code("scale_layout", operand.scale_layout) if operand.scale_layout else 0
    code, integer = FORMATS[operand.format].code, (operand.zero_point, operand.group_size or 0)
    return (
        operand.codes,
        operand.scale,
        operand.global_scale,
        code,
        layout,
        *operand.offset,
        *integer,
    )


def named_tensors(**inputs: Operand | Tensor | None) -> dict[str, object]:
    """Every tensor of these, by its name."""
    tensors: dict[str, object] = {}
    for name, each in inputs.items():
        tensors[name] = each.codes if isinstance(each, Operand) else each
        if isinstance(each, Operand):
            tensors[f"{name}_scale"] = each.scale
            tensors[f"{name}_global_scale"] = each.global_scale
            tensors[f"{name}_zero_point"] = each.zero_point
    return tensors
