"""Chooses the codes and the scales of weights."""

import torch
from torch import Tensor

from narrowgemm._operand import Operand
from narrowgemm.rounding._grids import grid_of
from narrowgemm.rounding._plain import round_plainly
from narrowgemm.rounding._search import search_scales


def round_weight(weight: Tensor, format: str, amax: float) -> Operand:
    """Round finite `[N, K]` values as well as can be without data, with linear scales.

    `amax`, their largest magnitude or more, sets NVFP4's global scale.
    """
    weight = weight.detach()
    weight = weight.float() if weight.dtype == torch.float64 else weight
    operand = round_plainly(weight, format, amax)
    if weight.numel() and (grid := grid_of(operand)):
        search_scales(weight, operand, grid)
    return operand
