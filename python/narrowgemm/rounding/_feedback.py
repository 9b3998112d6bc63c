"""Rounds weights a column at a time, so that later columns make up for the errors of earlier ones.

This is GPTQ's method (Frantar et al., 2022). With the inputs' second moments factored as
`feed @ diag(costs) @ feed.T`, the squared error of a row's outputs is the sum of
`costs * ((w - q) @ feed) ** 2`. Term j holds no column beyond j, so each is rounded in turn to make
its own term least.

Matrices are `[B, K, N]` here, so that a column of weights is contiguous.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from narrowgemm._nibbles import pack
from narrowgemm._operand import Operand, assemble, describe
from narrowgemm.rounding._grids import Grid, grid_of, nearest_e4m3
from narrowgemm.rounding._moments import Factors, Moments
from narrowgemm.rounding._plain import round_plainly
from narrowgemm.rounding._search import round_weight

# The columns that take the errors of all earlier ones in one product. Each group's size divides it.
_PANEL = 128
_FP8_TILE = 32
# A matrix with fewer inputs than this is rounded without them.
_FEWEST_TOKENS = 16


def round_with_feedback(
    weights: Sequence[Tensor],
    format: str,
    amaxes: Sequence[float],
    moments: Moments,
    group_size: int | None = None,
) -> list[Operand]:
    """Round B matrices of `[N, K]` for the least error in their outputs; see `round_weight`."""
    plain = [
        round_plainly(w, format, amax, group_size) for w, amax in zip(weights, amaxes, strict=True)
    ]
    grid = grid_of(plain[0])
    factors = moments.factor(grid.group if grid else 1)

    def arranged(matrices: Iterable[Tensor]) -> Tensor:
        return torch.stack([x.T[each] for x, each in zip(matrices, factors.order, strict=True)])

    scaled = (
        w.float() if like.global_scale is None else w.float() * like.global_scale
        for w, like in zip(weights, plain, strict=True)
    )
    values, steps = _sweep(arranged(scaled), factors, grid or arranged(map(_fp8_steps, plain)))

    operands = []
    for i, (like, tokens) in enumerate(zip(plain, moments.tokens().tolist(), strict=True)):
        places = factors.order[i].argsort()
        if tokens < _FEWEST_TOKENS:
            operands.append(round_weight(weights[i], format, amaxes[i], group_size))
        elif grid:
            codes = pack(grid.nibbles(values[i])[places].T).contiguous()
            scale = grid.scale(steps[i, places[:: grid.group] // grid.group].T.contiguous())
            operands.append(assemble(describe(like), codes, scale, like.global_scale))
        else:
            codes = values[i, places].T.contiguous().to(like.codes.dtype)
            operands.append(assemble(describe(like), codes, like.scale))
    return operands


def _fp8_steps(plain: Operand) -> Tensor:
    ones = torch.ones_like(plain.codes, dtype=torch.float32).to(plain.codes.dtype)
    return assemble(describe(plain), ones, plain.scale).dequantize()


def _sweep(weights: Tensor, factors: Factors, grid: Grid | Tensor) -> tuple[Tensor, Tensor]:
    """Return the grid's values and each group's steps, and leave the errors in `weights`.

    FP8 has each weight's step in the place of a grid.
    """
    k, feed = weights.shape[1], factors.feed.mT
    width = grid.group if isinstance(grid, Grid) else _FP8_TILE
    values, chosen = torch.empty_like(weights), []
    for first in range(0, k, width):
        start, tile = first - first % _PANEL, slice(first, first + width)
        if first == start:
            owed = feed[:, start : start + _PANEL, :start] @ weights[:, :start]
        near, inner = slice(start, tile.stop), feed[:, tile, tile].contiguous()
        aims = owed[:, first - start :][:, :width].baddbmm(feed[:, tile, near], weights[:, near])
        if isinstance(grid, Grid):
            values[:, tile], steps = _best_of_group(aims, inner, factors.costs[:, tile], grid)
        else:
            steps = grid[:, tile]
            values[:, tile] = _round_tile(aims, inner, steps[:, :, None], nearest_e4m3)[0][:, :, 0]
        weights[:, tile] -= values[:, tile] * steps
        chosen.append(steps)
    return values, torch.cat(chosen, 1)


def _best_of_group(aims: Tensor, feed: Tensor, costs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Round a group under several steps, feedback and all, and keep each row's best."""
    ideal = torch.linalg.solve_triangular(feed, aims, upper=False)
    plain = grid.fit(ideal.abs().amax(1))
    steps = torch.stack([plain, *grid.near(plain)], 1)
    each = steps[:, None].expand(-1, grid.group, -1, -1)
    values, misses = _round_tile(aims, feed, each, grid.nearest)
    losses = (costs[:, None] @ misses.square_().flatten(2)).view_as(steps)
    best = losses.mul_((steps / plain[:, None]).square_()).min(1, keepdim=True).indices
    return values.take_along_dim(best[:, None], 2)[:, :, 0], steps.gather(1, best)


def _round_tile(
    aims: Tensor, feed: Tensor, steps: Tensor, nearest: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Round `[B, G, N]` under `[B, G, C, N]` steps. Return the values, and how far each missed."""
    values, misses, rounded = (aims.new_empty(steps.shape) for _ in range(3))
    for j in range(aims.shape[1]):
        taken = (feed[:, j : j + 1, :j] @ rounded[:, :j].flatten(2)).view_as(steps[:, j])
        quotients = (aims[:, j, None] - taken).div_(steps[:, j])
        values[:, j] = value = nearest(quotients)
        torch.sub(quotients, value, out=misses[:, j])
        torch.mul(value, steps[:, j], out=rounded[:, j])
    return values, misses
