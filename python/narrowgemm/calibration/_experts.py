"""Rounds a layer's experts, each by the tokens that it is given, and computes their outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._operand import Operand
from narrowgemm.calibration._layer import Rounded, Weights, product
from narrowgemm.calibration._lockstep import Call
from narrowgemm.nn import _wide
from narrowgemm.rounding import Moments

# Small experts are rounded together, to share the steps of the loop over columns. These bound the
# elements of their moments.
_CPU_BATCH, _GPU_BATCH = 2**23, 2**28


class Experts:
    """A layer of wide experts, and what becomes of them."""

    def __init__(
        self,
        name: str,
        module: Module,
        weights: Weights,
        round_some: Callable[[Sequence[Tensor], Sequence[float], Moments], list[Operand]],
        rounded: Rounded,
        device: torch.device,
    ) -> None:
        self._name, self._module, self._weights = name, module, weights
        self._round, self._rounded, self._device = round_some, rounded, device
        self._count, self._hidden, self._inner = _wide.stacks_of(module)[1].shape
        self._activation = _wide.activation_of(module)

    def answer(self, calls: list[Call]) -> list[Tensor]:
        """Return the outputs. Experts that are not yet rounded are rounded on the way."""
        columns = zip(*(self._tokens(*call) for call in calls), strict=True)
        x, ids, weights = (torch.cat(column).to(self._device) for column in columns)
        total = torch.zeros_like(x, dtype=torch.float32)
        limit = _CPU_BATCH if x.is_cpu else _GPU_BATCH
        size = max(1, limit // max(self._hidden, self._inner) ** 2)
        for first in range(0, self._count, size):
            experts = range(first, min(first + size, self._count))
            shares = [torch.where(ids == expert, weights, 0).sum(1) for expert in experts]
            rows = [each.nonzero().squeeze(1) for each in shares]
            gains = [each[own] for each, own in zip(shares, rows, strict=True)]
            inner = self._project(experts, False, [x[own] for own in rows], gains)
            inner = [self._activation(each) for each in inner]
            outputs = self._project(experts, True, inner, gains)
            for own, output, gain in zip(rows, outputs, gains, strict=True):
                total[own] += output * gain[:, None]
        parts = total.to(x.dtype).split([call[0].numel() // self._hidden for call in calls])
        return [part.view(call[0].shape) for part, call in zip(parts, calls, strict=True)]

    def _tokens(self, x: Tensor, *routing: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = x.reshape(-1, self._hidden)
        if routing:
            ids, weights = sorted(routing, key=torch.is_floating_point)
            return x, ids.reshape(len(x), -1), weights.reshape(len(x), -1).float()
        # Llama 4 gives each expert a run of all tokens, with zeros for those that are not its own.
        ids = torch.arange(len(x), device=x.device) // (len(x) // self._count)
        return x, ids[:, None], x.any(1, keepdim=True).float()

    def _project(
        self, experts: range, is_down: bool, inputs: list[Tensor], gains: list[Tensor]
    ) -> list[Tensor]:
        parts = _wide.parts_of(self._module)
        parts = parts[-1:] if is_down else parts[:-1]
        for x in inputs:
            self._rounded.observe(self._name, x, is_down)
        if (experts[0], parts[0]) not in self._rounded.operands:
            moments = Moments(len(experts), inputs[0].shape[1], self._device)
            for index, (x, gain) in enumerate(zip(inputs, gains, strict=True)):
                moments.add(index, x, gain)
            weights = [self._weights(expert, is_down).to(self._device) for expert in experts]
            amaxes = [float(weight.abs().max()) for weight in weights]
            for index, part in enumerate(parts):
                rows = [weight.chunk(len(parts))[index] for weight in weights]
                for expert, w in zip(experts, self._round(rows, amaxes, moments), strict=True):
                    self._rounded.operands[expert, part] = w
        stack = _wide.stack_names(self._module)[is_down]
        return [
            product(
                x,
                self._rounded.values(expert, parts, self._device),
                _wide.bias_of(self._module, stack, expert),
            )
            for expert, x in zip(experts, inputs, strict=True)
        ]
