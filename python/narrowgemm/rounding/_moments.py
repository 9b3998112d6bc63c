"""What rounding needs to know about a layer's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

# Moments from few tokens say little about other text, so they are drawn towards the identity, under
# which feedback is the search without data. These are in units of the median column's moment, since
# a few columns of huge values can set the mean.
_DAMPING, _DAMPING_PER_COLUMN_PER_TOKEN = 0.01, 0.4
# In medians. A text's first token can be thousands of times the rest, and all their accuracy would
# be spent on its error.
_LARGEST_NORM = 128
# Shares of each column's own moment, tried in turn until float32 can factor the result.
_SAFETY = (0.001, 0.01, 0.1, 1.0)


class Factors(NamedTuple):
    """The damped moments, in the order of rounding, as `feed @ diag(costs) @ feed.T`."""

    order: Tensor
    """`[B, K]`: the columns, those of the largest inputs first."""
    feed: Tensor
    """`[B, K, K]`, upper triangular with a unit diagonal."""
    costs: Tensor
    """`[B, K]`."""


class Moments:
    """The second moments of the inputs of B matrices, each with K columns."""

    def __init__(self, count: int, k: int, device: torch.device) -> None:
        self.device = device
        self._second = torch.zeros(count, k, k, dtype=torch.float32, device=device)
        self._sums = torch.zeros(2, count, dtype=torch.float64, device=device)
        self._factors: dict[int, Factors] = {}

    def add(self, index: int, x: Tensor, gains: Tensor | None = None) -> None:
        """Take more inputs of one matrix. `gains` are what each token's output is multiplied by."""
        x = x.reshape(-1, x.shape[-1]).to(self._second)
        if not len(x):
            return
        norms = torch.linalg.vector_norm(x, dim=1)
        usual = torch.where(norms > 0, norms, torch.nan).nanmedian()
        factors = (_LARGEST_NORM * usual / norms).nan_to_num_().clamp_max_(1)
        shares = (norms > 0).double()
        if gains is not None:
            factors, shares = factors * gains, shares * gains.square()
        x = x * factors[:, None]
        self._second[index].addmm_(x.T, x)
        self._sums[:, index] += torch.stack([shares.sum(), shares.square().sum()])
        self._factors.clear()

    def tokens(self) -> Tensor:
        """Return how many tokens of equal gain would say as much about each matrix."""
        return (self._sums[0].square() / self._sums[1]).nan_to_num_().float()

    def factor(self, group: int) -> Factors:
        """Order the columns, keeping each `group` of them together, and factor the moments."""
        if group not in self._factors:
            self._factors[group] = self._factor(group)
        return self._factors[group]

    def _factor(self, group: int) -> Factors:
        sizes = self._second.diagonal(dim1=1, dim2=2)
        ranked, within = sizes.unflatten(1, (-1, group)).sort(descending=True, stable=True)
        groups = ranked[..., :1].argsort(dim=1, descending=True, stable=True)
        order = (within.take_along_dim(groups, 1) + groups * group).flatten(1)

        unit = sizes.median(1).values.maximum(sizes.mean(1) * 1e-6)
        # The lower factor of the columns in reverse is the upper factor that we need.
        pairs = zip(self._second, order.flip(1), strict=True)
        second = torch.stack([matrix[each[:, None], each] for matrix, each in pairs])
        second /= torch.where(unit > 0, unit, 1)[:, None, None]
        scarcity = sizes.shape[1] / self.tokens().clamp_min(1)
        damping = _DAMPING + _DAMPING_PER_COLUMN_PER_TOKEN * scarcity[:, None]
        diagonal = second.diagonal(dim1=1, dim2=2)
        own = diagonal.clone()
        for safety in _SAFETY:
            diagonal.copy_(own * (1 + safety) + damping)
            lower, failures = torch.linalg.cholesky_ex(second)
            if not failures.any():
                roots = lower.diagonal(dim1=1, dim2=2).clone()
                return Factors(order, lower.div_(roots[:, None]).flip(1, 2), roots.square().flip(1))
        raise ValueError("in calibration, a layer's inputs are too large to be squared in float32")
