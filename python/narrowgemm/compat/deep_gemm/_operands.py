"""What the dense and the grouped products make of their operands and recipes."""

from collections.abc import Sequence

import torch
from torch import Tensor

import narrowgemm as ng
from narrowgemm._errors import InvalidArgumentError
from narrowgemm.compat.deep_gemm._fp4 import as_mxfp4, is_fp4

Operand = Sequence[Tensor]  # Codes and their scales.
Recipe = Sequence[int] | None

BLOCK = 128  # The K to a scale in the default recipe.
SCALE_BLOCKS = ((128, 128), (1, 128), (32, 32), (1, 32))  # The rows and the K to a scale.


def not_pairs(names: str) -> InvalidArgumentError:
    """The error for operands that do not unpack."""
    return InvalidArgumentError(f"{names} should be given as (codes, scales)")


def b_scale_block(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[int, int]:
    """Check the recipes, and return the rows of B to a scale (0 if none is given) and its K."""
    if recipe is None and recipe_a is None and recipe_b is None:
        return 0, BLOCK
    if recipe is not None and recipe_a is None and recipe_b is None:
        if tuple(recipe[:1]) != (1,) or tuple(recipe[1:]) not in SCALE_BLOCKS:
            raise InvalidArgumentError(
                f"recipe is {recipe}; it should be (1, 128, 128), (1, 1, 128), (1, 32, 32) or "
                "(1, 1, 32)"
            )
        return recipe[1], recipe[2]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise InvalidArgumentError("recipe_a and recipe_b should come together, and without recipe")
    if tuple(recipe_a) not in ((1, 128), (1, 32)):
        raise InvalidArgumentError(f"recipe_a is {recipe_a}; it should be (1, 128) or (1, 32)")
    k = recipe_a[1]
    if tuple(recipe_b) not in ((k, k), (1, k)):
        raise InvalidArgumentError(
            f"recipe_b is {recipe_b}; with that recipe_a it should be ({k}, {k}) or (1, {k})"
        )
    return recipe_b[0], k


def mxfp4_operands(
    a: Operand, b: Operand, recipes: tuple[Recipe, Recipe, Recipe], ranks: tuple[int, int]
) -> tuple[ng.Operand, ng.Operand] | None:
    """Return A and B if B is FP4 with a scale for each 32 of a row, which needs no copy."""
    (x, x_scale), (w, w_scale), (recipe, recipe_a, recipe_b) = a, b, recipes
    if not is_fp4(w):
        return None
    if recipe is not None and tuple(recipe) == (1, 1, 32) and recipe_a is recipe_b is None:
        depth = 32
    elif recipe is None and recipe_b is not None and tuple(recipe_b) == (1, 32):
        _, depth = b_scale_block(None, recipe_a, recipe_a)
    else:
        return None
    _require_rank("a", x, ranks[0])
    _require_rank("b", w, ranks[1])
    if x.numel() == 0 or w.numel() == 0:
        x_scale, depth = unread_scales(x), BLOCK
        w_scale = w.new_empty((*w.shape[:-1], w.shape[-1] // 16), dtype=torch.uint8)
    tokens = ng.Operand(x, x_scale, "fp8-group" if depth == BLOCK else "fp8-group32")
    return tokens, as_mxfp4(w, w_scale)


def check_b_scale_rows(w: Tensor, w_scale: Tensor, rows: int, depth: int) -> None:
    """Hold B's scales to the recipe, where the library would go by their shape alone."""
    if w.ndim != w_scale.ndim or (not rows and w_scale.dtype == torch.int32):
        return
    rows = rows or BLOCK
    n = w.shape[-2]
    if w_scale.shape[-2] != (n + rows - 1) // rows:
        raise InvalidArgumentError(
            f"sfb, the scales of b, has {w_scale.shape[-2]} entries along N; N = {n} needs "
            f"{(n + rows - 1) // rows} under recipe (1, {rows}, {depth})"
        )


def unread_scales(codes: Tensor) -> Tensor:
    """Return scales of the right shape for an empty product, whose own are not to be looked at."""
    shape = codes.shape[:-1] + tuple((k + BLOCK - 1) // BLOCK for k in codes.shape[-1:])
    return codes.new_empty((), dtype=torch.float32).expand(shape)


def in_small_blocks(name: str, codes: Tensor, scale: Tensor, rows: int, ndim: int) -> ng.Operand:
    """An operand with a scale for each `rows` rows and 32 of K, which only `matmul` takes."""
    _require_rank(name, codes, ndim)
    try:
        return ng.Operand(codes, scale, "fp8-group32" if rows == 1 else "fp8-block32")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"in {name}, {error}") from None


def _require_rank(name: str, codes: Tensor, ndim: int) -> None:
    if codes.ndim != ndim:
        raise InvalidArgumentError(
            f"{name} has shape {list(codes.shape)}; it should have {ndim} dimensions"
        )


def transposed(name: str, operand: Operand, ndim: int = 2) -> Operand:
    """Swap the last two dimensions of the codes and of their scales."""
    try:
        codes, scale = operand
    except (TypeError, ValueError):
        raise not_pairs(name) from None
    _require_rank(name, codes, ndim)
    return codes.mT, scale.mT if scale.ndim == ndim else scale


def in_peer_terms(error: RuntimeError, names: str) -> RuntimeError:
    """Add to the library's refusal what DeepGEMM calls the arguments that it names."""
    return type(error)(f"{error} ({names})")
