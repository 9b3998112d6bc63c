"""What a right expert layer is. As in `_checker`, only torch is used."""

from collections.abc import Callable

import torch
from torch import Tensor

# Requantising moves an activation by at most 2^-4 of itself, and about evenly within that. Through
# the second product these errors add up as independent ones do, so the bound is in deviations.
_DEVIATION = 2.0**-4 / 3**0.5
_DEVIATIONS = 6


def _bound_in_16_bits(gate: Tensor, up: Tensor, down: Tensor, info: torch.finfo) -> Tensor:
    """Of one expert's rows, when the gate, up, the activations and the rows are each rounded."""

    def half_ulp(values: Tensor) -> Tensor:
        return values.abs().clamp_min(info.tiny) * (info.eps / 2)

    sigmoid = gate.sigmoid()
    silu, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    errors = (half_ulp(gate) * slope * up, half_ulp(up) * silu, half_ulp(silu * up))
    variance = torch.stack(errors).square().sum(0) / 3
    return _DEVIATIONS * (variance @ down.square().T).sqrt() + half_ulp((silu * up) @ down.T)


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
    ) -> None:
        """Take decoded tokens, and a function that gives an expert's decoded gate-up and down.

        `inner` is the type in which activations meet the weights.
        """
        x = x.double()
        self.value = torch.zeros_like(x)
        self._bound = torch.zeros_like(x)
        local = expert_ids[(expert_ids >= 0) & (expert_ids < experts)]
        for expert in sorted(set(local.tolist())):
            gate_up, down = weights_of(expert)
            tokens, choices = (expert_ids == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens] @ gate_up.T).chunk(2, dim=1)
            weights = expert_weights[tokens, choices].double().unsqueeze(1)
            activations = torch.nn.functional.silu(gate) * up * weights
            if inner == torch.float8_e4m3fn:
                deviation = _DEVIATION * (activations.square() @ down.square().T).sqrt()
                bound = _DEVIATIONS * deviation
            else:
                bound = _bound_in_16_bits(gate, up, down, torch.finfo(inner)) * weights.abs()
            self.value.index_add_(0, tokens, activations @ down.T)
            self._bound.index_add_(0, tokens, bound)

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
