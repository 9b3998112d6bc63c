"""DeepGEMM's measure of difference."""

from torch import Tensor

__all__ = ["calc_diff"]


def calc_diff(x: Tensor, y: Tensor) -> Tensor | float:
    """Return sum((x - y)^2) / sum(x^2 + y^2) in FP64, or 0.0 if both are all zero.

    One figure for the whole tensor can hide wrong elements, and even a wrong row.
    """
    x, y = x.double(), y.double()
    energy = (x.square() + y.square()).sum()
    return 0.0 if energy == 0 else (x - y).square().sum() / energy
