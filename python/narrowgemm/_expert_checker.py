"""What a right expert layer is. As in `_checker`, only torch is used."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowgemm._step_checker import exact_step
from narrowgemm._steps import Activation

# Requantising moves an activation by at most 2^-4 of itself, and about evenly within that. Through
# the second product these errors add up as independent ones do, so the bound is in deviations.
_DEVIATION = 2.0**-4 / 3**0.5
_DEVIATIONS = 6
_SWIGLU = Activation("swiglu")


def _half_ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return values.abs().clamp_min(info.tiny) * (info.eps / 2)


def _variance_in_16_bits(results: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Of the activations, when the gate, up and they themselves are each rounded."""
    exact = exact_step(results, activation)
    columns = torch.arange(results.shape[1], device=results.device)
    is_gate = columns % 2 == 0 if activation.interleaved else columns < len(columns) // 2
    errors = [
        exact_step(results + _half_ulp(results, dtype) * part, activation) - exact
        for part in (is_gate, ~is_gate)
    ]
    return torch.stack([*errors, _half_ulp(exact, dtype)]).square().sum(0) / 3


class LayerReference:
    """The layer in FP64, with nothing rounded after its input."""

    def __init__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        experts: int,
        weights_of: Callable[[int], tuple[Tensor, Tensor]],
        inner: torch.dtype = torch.float8_e4m3fn,
        *,
        activation: Activation = _SWIGLU,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """Take decoded tokens, and a function that gives an expert's decoded gate-up and down.

        `x` is `[T, H]`, or `[T, top_k, H]` with a row for each slot. `inner` is the type in which
        activations meet down.
        """
        slots = (x if x.ndim == 3 else x.unsqueeze(1)).double().expand(*expert_ids.shape, -1)
        self.value = torch.zeros_like(slots[:, 0])
        self._bound = torch.zeros_like(self.value)
        local = expert_ids[(expert_ids >= 0) & (expert_ids < experts)]
        for expert in sorted(set(local.tolist())):
            gate_up, down = weights_of(expert)
            tokens, choices = (expert_ids == expert).nonzero(as_tuple=True)
            results = slots[tokens, choices] @ gate_up.T
            if gate_up_bias is not None:
                results += gate_up_bias[expert]
            activations = exact_step(results, activation)
            rows = activations @ down.T + (0 if down_bias is None else down_bias[expert])
            if inner == torch.float8_e4m3fn:
                variance = (_DEVIATION * activations).square()
                # Beside those errors, only a bias makes the rounding of the rows count.
                last: Tensor | int = (
                    0
                    if down_bias is None
                    else _half_ulp(down_bias[expert].double(), torch.bfloat16)
                )
            else:
                variance = _variance_in_16_bits(results, activation, inner)
                last = _half_ulp(rows, inner)
            bound = _DEVIATIONS * (variance @ down.square().T).sqrt() + last
            weights = expert_weights[tokens, choices].double().unsqueeze(1)
            self.value.index_add_(0, tokens, rows * weights)
            self._bound.index_add_(0, tokens, bound * weights.abs())

    def fault(self, out: Tensor) -> str | None:
        """Judge every element, and say what is wrong, if anything."""
        info = torch.finfo(out.dtype)
        bound = self._bound + self.value.abs().clamp_min(info.tiny) * info.eps
        wrong = (~((out.double() - self.value).abs() <= bound)).nonzero()
        if len(wrong) == 0:
            return None
        token, column = wrong[0].tolist()
        return (
            f"{len(wrong)} of {out.numel()} elements are wrong; first at token {token}, column "
            f"{column}: {float(out[token, column]):.6g} for {float(self.value[token, column]):.6g}"
        )
