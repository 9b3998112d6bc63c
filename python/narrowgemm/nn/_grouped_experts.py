"""Stacked experts of any format."""

from typing import Any

from torch import Tensor

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._moe import moe
from narrowgemm._operand import Operand, assemble, describe
from narrowgemm.nn._module import QuantizedModule

_STACKS = ("gate_up_proj", "down_proj")


class GroupedExperts(QuantizedModule):
    """Quantised experts with SwiGLU, as one call of `moe`.

    The module keeps NVFP4's scales in the GEMM's tiled layout. Its `state_dict` has the linear one.

    Args:
        gate_up: `[E, 2 * I, H]`, the gate's rows first.
        down: `[E, H, I]`.
    """

    def __init__(self, gate_up: Operand, down: Operand) -> None:
        super().__init__()
        for name, operand in (("gate_up", gate_up), ("down", down)):
            if not isinstance(operand, Operand):
                raise InvalidArgumentError(
                    f"{name} is a {type(operand).__name__}; it should be an Operand"
                )
        if down.ndim != 3 or gate_up.shape != (len(down), 2 * down.shape[2], down.shape[1]):
            raise InvalidArgumentError(
                f"gate_up has shape {list(gate_up.shape)} and down {list(down.shape)}; they should "
                "be [E, 2 * I, H] and [E, H, I]"
            )
        self.num_experts = len(down)
        self._descriptions = {}
        for name, given in zip(_STACKS, (gate_up, down), strict=True):
            operand = given.to_layout("128x4") if given.scale_layout else given
            self._descriptions[name] = describe(operand)
            scales = {f"{name}_scale": operand.scale, f"{name}_global_scale": operand.global_scale}
            self._hold(**{name: operand.codes}, **scales)

    @property
    def gate_up(self) -> Operand:
        """The first weights, in the module's own memory."""
        return self._operand("gate_up_proj")

    @property
    def down(self) -> Operand:
        """The second weights, likewise."""
        return self._operand("down_proj")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Give each of `[T, H]` tokens the weighted sum of its `[T, top_k]` experts' outputs."""
        return moe(hidden_states, top_k_index, top_k_weights, self.gate_up, self.down)

    def extra_repr(self) -> str:
        """Give the sizes and the format."""
        sizes = "experts={}, hidden={}, intermediate={}".format(*self.down.shape)
        return f"{sizes}, format={self.gate_up.format}"

    def _operand(self, name: str) -> Operand:
        parts = [getattr(self, name + suffix) for suffix in ("", "_scale", "_global_scale")]
        return assemble(self._descriptions[name], *parts)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _STACKS:
            if (operand := self._operand(name)).scale_layout:
                destination[f"{prefix}{name}_scale"] = operand.to_layout("linear").scale

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        for name in _STACKS:
            own, key = self._operand(name), f"{prefix}{name}_scale"
            if own.scale_layout and key in state_dict:
                scale = state_dict[key].contiguous()
                codes = scale.new_empty((), dtype=own.codes.dtype).expand(own.codes.shape)
                linear = Operand(codes, scale, own.format, global_scale=1, scale_layout="linear")
                state_dict = {**state_dict, key: linear.to_layout(own.scale_layout).scale}
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)
