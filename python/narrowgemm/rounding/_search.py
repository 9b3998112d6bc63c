"""Gives each group of 4-bit weights the scale of least squared error."""

import torch
from torch import Tensor

from narrowgemm._nibbles import pack
from narrowgemm._operand import Operand
from narrowgemm.rounding._grids import Grid, grid_of
from narrowgemm.rounding._plain import round_plainly

# A CPU gains from its cache, and a GPU from fewer launches.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23


def round_weight(
    weight: Tensor, format: str, amax: float, group_size: int | None = None
) -> Operand:
    """Round finite `[N, K]` values as well as can be without data, with linear scales.

    `amax`, their largest magnitude or more, sets NVFP4's global scale. `group_size` is INT4's.
    """
    weight = weight.detach()
    operand = round_plainly(weight, format, amax, group_size)
    if weight.numel() and (grid := grid_of(operand)):
        _search(weight, operand, grid)
    return operand


def _search(weight: Tensor, operand: Operand, grid: Grid) -> None:
    """Improve the plain rounding of `[N, K]` values in place.

    A group keeps its bytes unless another scale gives it a smaller error.
    """
    rows = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // weight.shape[1])
    for start in range(0, len(weight), rows):
        some = slice(start, start + rows)
        # With a group in each column, every operation runs along contiguous memory.
        values = weight[some].reshape(-1, grid.group).T.contiguous().float()
        if operand.global_scale is not None:
            values = values * operand.global_scale
        _improve(values, grid, operand.codes[some], operand.scale[some])


def _improve(values: Tensor, grid: Grid, codes: Tensor, scale: Tensor) -> None:
    best = plain = grid.steps(scale.view(-1))
    largest = values.abs().amax(0)
    # The margin exceeds float32's error in these sums, so a tie never passes for a gain. Under a
    # scale of 0 the sum is NaN or is multiplied by infinity, so nothing beats it.
    least = _error(values / plain, grid) * (1 - 2**-12) - 2**-20
    for steps in grid.near(plain):
        error = _error(values / steps, grid) * (steps / plain).square_()
        wins = (error < least) & (largest <= steps * grid.reach)
        best, least = torch.where(wins, steps, best), torch.where(wins, error, least)

    changed = (best != plain)[:, None]
    packed = pack(grid.nibbles(grid.nearest(values / best).nan_to_num_()).T)
    for old, new in ((codes, packed), (scale, grid.scale(best))):
        groups = old.view(torch.uint8).view(len(changed), -1)
        groups.copy_(torch.where(changed, new.view(torch.uint8).view(groups.shape), groups))


def _error(quotients: Tensor, grid: Grid) -> Tensor:
    squares = grid.nearest(quotients).sub_(quotients).square_()
    while len(squares) > 1:  # The order of torch's own sum varies with the device.
        half = len(squares) // 2
        squares = squares[:half].add_(squares[half:])
    return squares[0]
