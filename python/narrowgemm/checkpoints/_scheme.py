"""What a configuration declares about a quantised layer, and the checks that its readers share."""

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

Settings = dict[str, Any]
Activations = Literal["static", "dynamic", "wide"]

ANY_LAYER = "Linear"
"""The target that covers every layer, experts and transposed ones included."""
WHOLE = 2**62
"""A block's size along an axis that it covers."""


@dataclass(frozen=True)
class Scheme:
    """What is declared about a quantised layer. None leaves it to the tensors."""

    format: Literal["fp8", "nvfp4"] | None = None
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
