"""What right routing is. As in `_checker`, only torch is used."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Of a weight, in FP32 arithmetic. An exponential multiplies its argument's error by up to 88.
_ARITHMETIC, _UNDERFLOW = 2.0**-16, 1e-30
# Two values that are nearer than this, relatively, may change places in FP32.
_NEAR = 2.0**-20


@dataclass
class RouteReference:
    """Routing in FP64. It takes the keywords of `route`, for `[T, E]` logits without NaN.

    Attributes:
        logit_error: How far the logits that were routed may be from these.
    """

    logits: Tensor
    top_k: int
    bias: Tensor | None = None
    scoring: str = "softmax"
    renormalize: bool = True
    selection_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    expert_scale: Tensor | None = None
    table: Tensor | None = None
    token_ids: Tensor | None = None
    shared_experts: int = 0
    shared_gates: bool = False
    logit_error: float = 0.0

    def __post_init__(self) -> None:
        logits = self.logits.double() + (0 if self.bias is None else self.bias.double())
        self._experts = logits.shape[1] - self.shared_gates * self.shared_experts
        self._routed, self._gates = logits[:, : self._experts], logits[:, self._experts :]
        if self.scoring == "softmax":
            self._scores = self._routed.softmax(1)
        elif self.scoring == "sigmoid":
            self._scores = self._routed.sigmoid()
        else:
            self._scores = torch.logaddexp(self._routed, logits.new_zeros(())).sqrt()

    def choose(self) -> tuple[Tensor, Tensor]:
        """Return all ids, and for each token whether a rounding could change them."""
        ids, is_open = self._chosen() if self.table is None else self._listed(self.table)
        shared = self._experts + torch.arange(self.shared_experts, device=ids.device)
        return torch.cat([ids, shared.expand(len(ids), -1)], 1), is_open

    def weigh(self, ids: Tensor) -> Tensor:
        """Return the weights of these ids."""
        routed = ids[:, : self.top_k].long()
        places = routed.clamp_min(0)
        weights = self._scores.gather(1, places).where(routed >= 0, 0)
        if self.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scale is not None:
            weights = weights * self.expert_scale.double()[places]
        ones = weights.new_ones(len(ids), self.shared_experts)
        shared = self._gates.sigmoid() if self.shared_gates else ones
        return torch.cat([weights * self.scale, shared], 1)

    def check_ids(self, ids: Tensor) -> str | None:
        """Say what is wrong, if anything. Where they are open, any distinct ones in range pass."""
        wanted, is_open = self.choose()
        routed = ids[:, : self.top_k].sort().values
        is_valid = (
            (routed.diff() > 0).all(1) & (routed[:, 0] >= 0) & (routed[:, -1] < self._experts)
        )
        is_valid &= (ids == wanted)[:, self.top_k :].all(1)
        wrong = (~((ids == wanted).all(1) | (is_open & is_valid))).nonzero()
        if not len(wrong):
            return None
        token = int(wrong[0])
        return f"token {token} has the ids {ids[token].tolist()} for {wanted[token].tolist()}"

    def check_weights(self, weights: Tensor, ids: Tensor | None = None) -> str | None:
        """Likewise. Without `ids`, tokens whose ids are open pass."""
        chosen, is_open = self.choose()
        wanted = self.weigh(chosen if ids is None else ids)
        bound = wanted.abs() * (_ARITHMETIC + 2 * self.logit_error) + _UNDERFLOW
        is_right = (weights.double() - wanted).abs() <= bound
        wrong = (~(is_right | (is_open.unsqueeze(1) & (ids is None)))).nonzero()
        if not len(wrong):
            return None
        at = tuple(wrong[0].tolist())
        return f"{len(wrong)} weights are wrong; at {at}, {weights[at]:.9g} for {wanted[at]:.9g}"

    def fault(self, ids: Tensor, weights: Tensor) -> str | None:
        """Judge both results."""
        return self.check_ids(ids) or self.check_weights(weights, ids)

    def _listed(self, table: Tensor) -> tuple[Tensor, Tensor]:
        assert self.token_ids is not None
        tokens = self.token_ids.long()
        padded = torch.cat([table.long(), tokens.new_full((1, self.top_k), -1)])
        ids = padded[tokens.where((tokens >= 0) & (tokens < len(table)), -1)]
        return ids.where((ids >= 0) & (ids < self._experts), -1), torch.zeros_like(tokens).bool()

    def _chosen(self) -> tuple[Tensor, Tensor]:
        values, counted = self._routed, 1
        if self.selection_bias is not None:
            values, counted = self._scores + self.selection_bias.double(), 2
        runs = values.unflatten(1, (self.groups, -1))
        run_values = runs.sort(descending=True).values[..., :counted].sum(2)
        best_runs, runs_are_open = self._best(run_values, self.top_groups)
        is_kept = torch.zeros_like(run_values).bool().scatter(1, best_runs, True)
        # Below even a logit of minus infinity.
        kept = runs.clamp_min(-1e300).where(is_kept.unsqueeze(2), -math.inf)
        ids, is_open = self._best(kept.flatten(1), self.top_k)
        return ids, is_open | runs_are_open

    def _best(self, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        ordered, places = values.sort(descending=True, stable=True)
        gaps = -ordered[:, : count + 1].diff()
        is_exact = self.bias is None and self.selection_bias is None
        sizes = ordered[:, : gaps.shape[1]].abs().clamp_min(1)
        near = sizes * (0 if is_exact else _NEAR) + 4 * self.logit_error
        return places[:, :count], ((gaps > 0) & (gaps <= near)).any(1)
