"""What a configuration declares about a quantised layer, and the checks that its readers share."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from narrowgemm._nibbles import MX_BLOCK
from narrowgemm._spellings import Packing

Settings = dict[str, Any]
Activations = Literal["static", "dynamic", "wide"]

ANY_LAYER = "Linear"
"""The target that covers every layer, experts and transposed ones included."""
WHOLE = 2**62
"""A block's size along an axis that it covers."""


@dataclass(frozen=True)
class Scheme:
    """What is declared about a quantised layer. None leaves it to the tensors."""

    format: Literal["fp8", "nvfp4", "mxfp4", "int4"] | None = None
    activations: Activations | None = None
    """Quantised under a stored scale, under their own, or not at all."""
    block: tuple[int, int] | None = None
    unblocked: bool = False
    """The weight has a scale per channel or tensor."""
    pow2_scales: bool = False
    input_limit: float | None = None
    """The magnitude at which activations saturate."""
    unrounded: bool = False
    """A wide weight that has scales is yet to be rounded under them."""
    packing: Packing | None = None
    """Of INT4, whose groups are its `block`."""
    symmetric: bool = True


MXFP4 = Scheme("mxfp4", "wide")
MXFP8 = Scheme("fp8", "dynamic", (1, MX_BLOCK), pow2_scales=True)


def one_of(name: str, value: Any, known: Collection[Any]) -> Any:
    """Return the known option that `value` is, in whatever case."""
    for option in known:
        if isinstance(option, str) and isinstance(value, str):
            if option.lower() == value.lower():
                return option
        elif option == value:
            return option
    wanted = ", ".join(repr(option) for option in known if option is not None) or "absent"
    raise refusal(name, value, wanted)


def refusal(name: str, value: Any, wanted: str) -> ValueError:
    """Return the error for an option that cannot be honoured."""
    return ValueError(
        f"{name} is {reprlib.repr(value)}, which is not supported; it should be {wanted}"
    )


def block_of(name: str, value: Any) -> tuple[int, int]:
    """Return a block's rows and columns."""
    sizes = value if isinstance(value, list) else []
    if len(sizes) != 2 or not all(type(n) in (int, float) and n >= 1 and n % 1 == 0 for n in sizes):
        raise refusal(name, value, "two sizes, such as [128, 128]")
    return int(min(sizes[0], WHOLE)), int(min(sizes[1], WHOLE))


def int4_groups(name: str, size: Any) -> tuple[int, int]:
    """Return the block of INT4's groups of this size, for which -1 is the whole row."""
    if size == -1:
        return 1, WHOLE
    if type(size) is not int or size <= 0 or size % MX_BLOCK:
        raise refusal(name, size, f"a multiple of {MX_BLOCK}, or -1")
    return 1, size
