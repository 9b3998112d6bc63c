"""Stacked experts of any format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgemm._autocast import any_autocast, autocast
from narrowgemm._errors import InvalidArgumentError, UnsupportedError
from narrowgemm._formats import PLAIN, formats_that_meet
from narrowgemm._moe import moe
from narrowgemm._operand import Description, Operand, assemble, describe, tensors_of
from narrowgemm._spellings import Spelling
from narrowgemm._steps import Activation, find_activation
from narrowgemm.nn import _expert_steps, _operands
from narrowgemm.nn._activations import Function, identify
from narrowgemm.nn._expert_updates import ExpertUpdates
from narrowgemm.nn._module import QuantizedModule, require_codes
from narrowgemm.nn._wide import STACKS


class GroupedExperts(QuantizedModule):
    """Quantised experts, as one call of `moe`.

    It keeps a 4-bit format's scales in the GEMM's tiled layout. Its `state_dict` has linear ones.

    Args:
        gate_up: `[E, 2 * I, H]`, or `[E, I, H]` without a gate. An `Operand`, or a wide tensor.
        down: `[E, H, I]`.
        activation: As for `moe`, or any function of the first GEMM's `[T, 2 * I]`. One that the
            kernels lack runs between two grouped GEMMs.
        gate_up_bias: As for `moe`.
        down_bias: Likewise.
        up_scale: Likewise.
        activations: Likewise. With FP8 weights, "16-bit" leaves them wide, which no kernel takes,
            so each call decodes the weights.
        gate_up_input_scale: As for `moe`.
        down_input_scale: Likewise.
        pow2_scales: Likewise.
        input_limit: First holds each input of either GEMM to this magnitude.
    """

    _SCALE = "{}_scale"
    spelling: Spelling | None = None
    """How `state_dict` stores each stack, where a checkpoint has a way of its own."""

    def __init__(
        self,
        gate_up: Operand | Tensor,
        down: Operand | Tensor,
        *,
        activation: Activation | str | Function = "swiglu",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        up_scale: Tensor | None = None,
        activations: str | None = None,
        gate_up_input_scale: Tensor | None = None,
        down_input_scale: Tensor | None = None,
        pow2_scales: bool = False,
        input_limit: float | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        _check_types(gate_up, down)
        known: Any = activation
        if callable(activation):
            known = identify(
                activation, gate_up.shape[-2], getattr(activation, "owner", activation)
            )
        self.activation = find_activation("activation", known) if known else activation
        _check_shapes(gate_up, down, self.activation)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.activations, self.pow2_scales, self.input_limit = activations, pow2_scales, input_limit
        self._is_fused = bool(known) and input_limit is None

        self._parts: dict[str, tuple[Description | None, list[str]]] = {}
        self._decoded: set[str] = set()
        """The stacks that no kernel takes as they are held."""
        for name, given in zip(STACKS, (gate_up, down), strict=True):
            self._hold_stack(name, given)
        self._hold(
            gate_up_proj_bias=gate_up_bias,
            down_proj_bias=down_bias,
            up_scale=up_scale,
            gate_up_proj_input_scale=gate_up_input_scale,
            down_proj_input_scale=down_input_scale,
        )
        self.register_buffer("_expert_map", None, persistent=False)

    def _hold_stack(self, name: str, w: Operand | Tensor) -> None:
        if isinstance(w, Tensor):
            self._parts[name] = None, [name]
            self._decoded.add(name)
            self._hold(**{name: w})
            return
        third = "zero_point" if w.global_scale is None else "global_scale"
        names = [name, self._SCALE.format(name), f"{name}_{third}"][: len(tensors_of(w))]
        w = _operands.tiled(w)
        self._parts[name] = describe(w), names
        self._hold(**dict(zip(names, tensors_of(w), strict=True)))
        if self.activations == PLAIN and PLAIN not in formats_that_meet(w.format):
            self._decoded.add(name)

    @property
    def gate_up(self) -> Any:
        """The first weights, in the module's own memory."""
        return self._stack("gate_up_proj")

    @property
    def down(self) -> Any:
        """The second weights, likewise."""
        return self._stack("down_proj")

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        _updates: Sequence[ExpertUpdates] = (),
    ) -> Tensor:
        """Give each of `[T, H]` tokens the weighted sum of its `[T, top_k]` experts' outputs."""
        x, held = autocast(hidden_states) if any_autocast() else hidden_states, self._buffers
        stacks = [self._stack(name, x.dtype) for name in STACKS]
        options: dict[str, Any] = {
            "activation": self.activation,
            "gate_up_bias": held["gate_up_proj_bias"],
            "down_bias": held["down_proj_bias"],
            "up_scale": held["up_scale"],
            "activations": None if self.activations == PLAIN else self.activations,
            "gate_up_input_scale": held["gate_up_proj_input_scale"],
            "down_input_scale": held["down_proj_input_scale"],
            "pow2_scales": self.pow2_scales,
            "expert_map": held["_expert_map"],
        }
        if self._is_fused and not (self._decoded and x.dtype == torch.float32):
            if not _updates:
                return moe(x, top_k_index, top_k_weights, *stacks, **options)
            # The pools are for all of the layer's experts, of which a map would give us some.
            if len(_updates) == 1 and _updates[0].suit(x) and held["_expert_map"] is None:
                options |= _updates[0].for_moe(x)
                return moe(x, top_k_index, top_k_weights, *stacks, **options)
        options |= {"limit": self.input_limit, "updates": _updates}
        return _expert_steps.run(x, top_k_index, top_k_weights, *stacks, **options)

    def extra_repr(self) -> str:
        """Give the sizes and the format."""
        sizes = "experts={}, hidden={}, intermediate={}".format(*self.down.shape)
        return f"{sizes}, format={getattr(self.gate_up, 'format', 'wide')}"

    def _stack(self, name: str, dtype: torch.dtype | None = None) -> Any:
        """With the activations' `dtype`, it is what a GEMM takes."""
        (description, names), held = self._parts[name], self._buffers
        w: Any = held[name]
        if description:
            w = assemble(description, *[held[each] for each in names])  # type: ignore[arg-type]
        if dtype is None or name not in self._decoded:
            return w
        return w.dequantize(dtype) if description else w.to(dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, (description, names) in self._parts.items():
            if self.spelling:
                for each in names:
                    del destination[prefix + each]
                stored = self.spelling.write(self._stack(name))
                destination.update({f"{prefix}{name}_{role}": x for role, x in stored.items()})
            elif description and description.scale_layout:
                tensors = tensors_of(_operands.untiled(self._stack(name)))
                destination.update(zip((prefix + x for x in names), tensors, strict=True))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        # PEFT finds no parameter to adapt here, and would go on without these factors.
        for key in (key for key in state_dict if key.startswith(prefix) and ".lora_" in key):
            raise UnsupportedError(
                f"{key} adapts quantised experts, which PEFT cannot do; keep them wide, with "
                'skip=["experts"]'
            )
        for stack, (description, names) in self._parts.items():
            keys = [prefix + name for name in names]
            own = dict(zip(keys, map(self.get_buffer, names), strict=True))
            roles = self.spelling.write(self._stack(stack)) if self.spelling else ()
            spelt = {role: f"{prefix}{stack}_{role}" for role in roles}
            if self.spelling and state_dict.keys() >= {*spelt.values()}:
                w = self.spelling.read({role: state_dict[key] for role, key in spelt.items()})
                state_dict = {k: x for k, x in state_dict.items() if k not in spelt.values()}
                state_dict |= zip(keys, tensors_of(w), strict=True)
            elif not state_dict.keys() >= {*keys}:
                # Codes mean nothing under other scales, so none is taken.
                state_dict = {**state_dict, **{k: own[k] for k in keys if k in state_dict}}
            elif description and description.scale_layout:
                given = (state_dict[key].contiguous() for key in keys)
                w = _operands.tiled(assemble(description._replace(scale_layout="linear"), *given))
                state_dict = {**state_dict, **dict(zip(keys, tensors_of(w), strict=True))}
            for key in (key for key in keys if key in state_dict):
                require_codes(key, state_dict[key], own[key])
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


def _check_types(gate_up: Operand | Tensor, down: Operand | Tensor) -> None:
    for name, w in (("gate_up", gate_up), ("down", down)):
        if not isinstance(w, Operand) and not (isinstance(w, Tensor) and w.itemsize > 1):
            raise InvalidArgumentError(
                f"{name} is a {type(w).__name__}; it should be an Operand or a wide tensor"
            )


def _check_shapes(gate_up: Operand | Tensor, down: Operand | Tensor, activation: Any) -> None:
    factors = [1, 2] if callable(activation) else [1 if activation.name == "relu2" else 2]
    if down.ndim != 3 or gate_up.shape not in [
        (len(down), factor * down.shape[2], down.shape[1]) for factor in factors
    ]:
        raise InvalidArgumentError(
            f"gate_up has shape {list(gate_up.shape)} and down {list(down.shape)}; they should "
            "be [E, 2 * I, H] and [E, H, I], or without a gate [E, I, H] and [E, H, I]"
        )
