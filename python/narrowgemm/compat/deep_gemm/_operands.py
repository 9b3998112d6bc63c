"""What the dense and the grouped products make of their operands and recipes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgemm._errors import InvalidArgumentError

Operand = Sequence[Tensor]  # Codes and their scales.
Recipe = Sequence[int] | None

_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def not_pairs(names: str) -> InvalidArgumentError:
    """The error for operands that do not unpack."""
    return InvalidArgumentError(f"{names} should be given as (codes, scales)")


def rows_per_b_scale(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> int:
    """Check the recipes, and return the rows of B to a scale; 0 if none is given."""
    if recipe is None and recipe_a is None and recipe_b is None:
        return 0
    if recipe is not None and recipe_a is None and recipe_b is None:
        if tuple(recipe) not in ((1, 128, 128), (1, 1, 128)):
            raise InvalidArgumentError(
                f"recipe is {recipe}; it should be (1, 128, 128) or (1, 1, 128)"
            )
        return recipe[1]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise InvalidArgumentError("recipe_a and recipe_b should come together, and without recipe")
    if tuple(recipe_a) != (1, 128):
        raise InvalidArgumentError(f"recipe_a is {recipe_a}; it should be (1, 128)")
    if tuple(recipe_b) not in ((128, 128), (1, 128)):
        raise InvalidArgumentError(f"recipe_b is {recipe_b}; it should be (128, 128) or (1, 128)")
    return recipe_b[0]


def check_b_scale_rows(w: Tensor, w_scale: Tensor, rows: int) -> None:
    """Hold B's scales to the recipe, where the library would go by their shape alone."""
    if w.ndim != w_scale.ndim or (not rows and w_scale.dtype == torch.int32):
        return
    rows = rows or 128
    n = w.shape[-2]
    if w_scale.shape[-2] != (n + rows - 1) // rows:
        raise InvalidArgumentError(
            f"sfb, the scales of b, has {w_scale.shape[-2]} entries along N; N = {n} needs "
            f"{(n + rows - 1) // rows} under recipe (1, {rows}, 128)"
        )


def unread_scales(codes: Tensor) -> Tensor:
    """Return scales of the right shape for an empty product, whose own are not to be looked at."""
    shape = codes.shape[:-1] + tuple((k + 127) // 128 for k in codes.shape[-1:])
    return codes.new_empty((), dtype=torch.float32).expand(shape)


def transposed(name: str, operand: Operand, ndim: int = 2) -> Operand:
    """Swap the last two dimensions of the codes and of their scales."""
    try:
        codes, scale = operand
    except (TypeError, ValueError):
        raise not_pairs(name) from None
    if codes.ndim != ndim:
        raise InvalidArgumentError(
            f"{name} has shape {list(codes.shape)}; it should have {ndim} dimensions"
        )
    return codes.mT, scale.mT if scale.ndim == ndim else scale


def in_peer_terms(error: RuntimeError, x: Tensor, w: Tensor, names: str) -> RuntimeError:
    """Add to the library's refusal what DeepGEMM calls the arguments that it names."""
    fp4 = x.dtype in _FP4_DTYPES or w.dtype in _FP4_DTYPES
    note = "FP4 operands are not supported; " if fp4 else ""
    return type(error)(f"{error} ({note}{names})")
