"""Experts from the tensors or the linear layers that a checkpoint holds."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowgemm._errors import InvalidArgumentError
from narrowgemm._formats import PLAIN
from narrowgemm._operand import Operand, describe, tensors_of
from narrowgemm._operation import widen_e8m0
from narrowgemm._spellings import GPT_OSS
from narrowgemm._steps import Activation
from narrowgemm.nn import _operands, _wide
from narrowgemm.nn._activations import Function
from narrowgemm.nn._block_linear import BLOCK
from narrowgemm.nn._expert_updates import ExpertUpdates
from narrowgemm.nn._grouped_experts import GroupedExperts
from narrowgemm.nn._layers import has_operand, layer_of, part_of, wide_layer
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import ceil_div, require

Expert = tuple[Sequence[Module], Module]
"""The layers that take an expert's input, and its last one."""

_PLAIN_FP8 = ("fp8-block", "fp8-group", "fp8-channel", "fp8-tensor")


class Fp8Experts(GroupedExperts):
    """FP8 experts with SwiGLU.

    Each scale is float32 or `float8_e8m0fnu`, with a row for every 128 of its weight's or for every
    one, and a column for every 128 of its weight's or for all.

    Args:
        gate_up_proj: `[E, 2 * I, H]`, `float8_e4m3fn`, the gate's rows first.
        gate_up_proj_scale_inv: Its scales, which multiply.
        down_proj: `[E, H, I]`, `float8_e4m3fn`.
        down_proj_scale_inv: Its scales.
    """

    _SCALE = "{}_scale_inv"

    def __init__(
        self,
        gate_up_proj: Tensor,
        gate_up_proj_scale_inv: Tensor,
        down_proj: Tensor,
        down_proj_scale_inv: Tensor,
    ) -> None:
        require("down_proj", down_proj, torch.float8_e4m3fn, "E", "H", "I")
        count, hidden, inner = down_proj.shape
        require("gate_up_proj", gate_up_proj, down_proj.dtype, count, 2 * inner, hidden)
        super().__init__(
            _fp8_stack("gate_up_proj_scale_inv", gate_up_proj, gate_up_proj_scale_inv),
            _fp8_stack("down_proj_scale_inv", down_proj, down_proj_scale_inv),
        )


def _fp8_stack(name: str, codes: Tensor, scale: Tensor) -> Operand:
    (count, n, k), scale = codes.shape, widen_e8m0(scale)
    format, shape = "fp8-block", (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    if scale.shape[1:] == (n, 1):
        format, shape = "fp8-channel", (n, 1)
    elif scale.shape[1:2] == (n,):
        format, shape = "fp8-group", (n, shape[1])
    require(name, scale, torch.float32, count, *shape)
    return Operand(codes, scale, format)


class _Matrix(NamedTuple):
    """The layers of one expert that share an input, as one."""

    w: Any
    bias: Tensor | None = None
    input_scale: Tensor | None = None
    up_global_scale: Tensor | None = None
    treatment: tuple[Any, ...] = (None, False, None)
    """`activations`, `pow2_scales` and `input_limit`."""

    def kind(self) -> tuple[Any, ...]:
        """What the matrices of one stack have in common."""
        tensors = tensors_of(self.w) if isinstance(self.w, Operand) else [self.w]
        format = describe(self.w) if isinstance(self.w, Operand) else None
        present = (self.bias is None, self.input_scale is None)
        return format, self.treatment, present, *((x.shape, x.dtype) for x in tensors)


class _Stacks:
    """Room for the experts of one kind."""

    def __init__(self, like: tuple[_Matrix, _Matrix], most: int) -> None:
        self.experts: list[int] = []
        self._most = most
        self._pair = tree_map_only(Tensor, lambda x: x.new_empty((most, *x.shape)), like)

    def add(self, expert: int, pair: tuple[_Matrix, _Matrix]) -> None:
        for stack, own in zip(tree_leaves(self._pair), tree_leaves(pair), strict=True):
            if isinstance(own, Tensor):
                _operands.bits(stack)[len(self.experts)] = _operands.bits(own).detach()
        self.experts.append(expert)

    def finish(self) -> Any:
        if len(self.experts) == self._most:
            return self._pair
        return tree_map_only(Tensor, lambda x: x[: len(self.experts)].clone(), self._pair)


class LinearExperts(GroupedExperts):
    """Experts made of linear layers of any formats, which are copied into stacks.

    Experts of one format are one call of `moe`, however many they are. NVFP4 ones get 16-bit
    activations, and a gate and an up projection with two static scales get the larger.

    Args:
        gate_up: For each expert, the layers whose outputs side by side go to `activation`.
        down: Each expert's last layer.
        activation: A function, or as for `moe`. By default SwiGLU, with the gate first.
    """

    def __init__(
        self,
        gate_up: Sequence[Sequence[Module]],
        down: Sequence[Module],
        activation: Activation | str | Function = "swiglu",
    ) -> None:
        if len(gate_up) != len(down) or not len(down):
            raise InvalidArgumentError(f"gate_up has {len(gate_up)} experts; down has {len(down)}")
        self._fill(zip(gate_up, down, strict=True), len(down), activation)

    def _fill(self, experts: Iterable[Expert], count: int, activation: Any) -> None:
        """Each expert is copied as it comes, so that its layers need not outlive that."""
        kinds: dict[object, _Stacks] = {}
        spellings = set()
        for expert, (parts, last) in enumerate(experts):
            pair = _matrix(parts), _matrix([last])
            kind = pair[0].kind(), pair[1].kind()
            if kind not in kinds:
                kinds[kind] = _Stacks(pair, count - expert)
            kinds[kind].add(expert, pair)
            spellings |= {getattr(layer, "spelling", None) for layer in (*parts, last)}
        own, *others = sorted(kinds.values(), key=lambda stacks: -len(stacks.experts))
        self._take(own, count, activation)
        if spellings == {GPT_OSS}:  # The one that is for whole stacks.
            self.spelling = GPT_OSS
        self.others.extend(
            object.__new__(LinearExperts)._take(x, count, activation) for x in others
        )

    def _take(self, stacks: _Stacks, count: int, activation: Any) -> "LinearExperts":
        (w1, b1, s1, up, how1), (w2, b2, s2, _, how2) = stacks.finish()
        members = stacks.experts
        if up is not None and torch.equal(up, w1.global_scale):
            up = None
        activations, pow2_scales, limit = how1
        if how2[0] != activations:  # One keyword serves both GEMMs, so both get the wider.
            activations = PLAIN if PLAIN in (activations, how2[0]) else None
        GroupedExperts.__init__(
            self,
            w1,
            w2,
            activation=activation,
            gate_up_bias=b1,
            down_bias=b2,
            up_scale=None if up is None else w1.global_scale / up,
            activations=activations,
            gate_up_input_scale=s1,
            down_input_scale=s2,
            pow2_scales=pow2_scales and s1 is None and s2 is None,
            input_limit=limit,
        )
        self._hold(up_global_scale=up)
        self.num_experts, self.others = count, torch.nn.ModuleList()
        if len(members) < count:
            places = {e: place for place, e in enumerate(members)}
            places_of_all = [places.get(e, -1) for e in range(count)]
            self._expert_map = torch.tensor(places_of_all, dtype=torch.int32, device=w2.device)
        return self

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        _updates: Sequence[ExpertUpdates] = (),
    ) -> Tensor:
        """Give each of `[T, H]` tokens the weighted sum of its `[T, top_k]` experts' outputs."""
        given = hidden_states, top_k_index, top_k_weights
        out = GroupedExperts.forward(self, *given, _updates=_updates)
        for other in self._modules["others"]:  # type: ignore[union-attr]
            out = out + other(*given, _updates=_updates)
        return out


class DealtExperts(LinearExperts):
    """Llama 4's form, whose input has a run of all the tokens for each expert.

    A token that did not choose an expert is zeros there, and so is its result.
    """

    def forward(self, hidden_states: Tensor, *_: Tensor) -> Tensor:  # type: ignore[override]
        """Apply each expert to the rows of its run that are not zeros."""
        x = hidden_states.reshape(self.num_experts, -1, hidden_states.shape[-1])
        ids = torch.arange(self.num_experts, device=x.device)[:, None].where((x != 0).any(2), -1)
        ones = x.new_ones((ids.numel(), 1))
        return LinearExperts.forward(self, x.flatten(0, 1), ids.view(-1, 1), ones)


def _matrix(parts: Sequence[Any]) -> _Matrix:
    for part in parts:
        if not isinstance(part, torch.nn.Linear):
            raise InvalidArgumentError(
                f"an expert holds a {type(part).__name__}; it should hold linear layers"
            )
    bias = None
    if given := [part.bias for part in parts if part.bias is not None]:
        zeros = given[0].new_zeros
        bias = torch.cat([zeros(x.out_features) if x.bias is None else x.bias for x in parts])
    if all(map(has_operand, parts)):
        treatments = {(x.activations, x.pow2_scales, x.input_limit) for x in parts}
        w, wholes = (
            _operands.join([x.operand for x in parts]),
            [x.operand.global_scale for x in parts],
        )
        is_halved = len(parts) == 2 and parts[0].out_features == parts[1].out_features
        if w is not None and len(treatments) == 1:
            w = _operands.tiled(w)
            if w.global_scale is None:
                statics = [x.input_scale for x in parts]
                static = None if any(x is None for x in statics) else torch.cat(statics).max()
                return _Matrix(w, bias, static, None, *treatments)
            if (is_halved and bias is None) or all(x == wholes[0] for x in wholes):
                return _Matrix(w, bias, None, wholes[-1])
    # No format holds all of its parts, so it is held wide.
    values = [x.dequantize() if isinstance(x, QuantizedLinear) else x.weight for x in parts]
    return _Matrix(torch.cat(values).detach(), bias)


def replace_experts(wide: Module, experts: Iterable[Expert], count: int) -> GroupedExperts:
    """Return a module that does what `wide` does, with these layers as its weights."""
    module = object.__new__(DealtExperts if _wide.is_dealt(wide) else LinearExperts)
    module._fill(experts, count, _wide.activation_of(wide))
    stacks = module.gate_up, module.down
    settings = module.activation, module.activations, module.pow2_scales, module.input_limit
    if (
        type(module) is LinearExperts
        and settings == (Activation("swiglu"), None, False, None)
        and len(list(module.buffers())) == 2 * len(stacks)
        and all(isinstance(w, Operand) and w.format in _PLAIN_FP8 for w in stacks)
        and not any(any(w.offset) for w in stacks)
    ):
        tensors = ((w.codes, _per_row(w) if w.format == "fp8-tensor" else w.scale) for w in stacks)
        return Fp8Experts(*itertools.chain.from_iterable(tensors))
    return module


def _per_row(w: Operand) -> Tensor:
    return w.scale.expand(*w.shape[:2], 1)


def layers_of(experts: GroupedExperts, in_halves: bool) -> Iterator[tuple[int, list[Any]]]:
    """Give each expert with its layers, which have no biases: gate and up or both, then down."""
    for group in (experts, *getattr(experts, "others", ())):
        held: Any = group._buffers
        places = held["_expert_map"]
        ids = range(len(group.down)) if places is None else (places >= 0).nonzero()[:, 0].tolist()
        for place, expert in enumerate(ids):
            first, last = (_layer(group, name, place) for name in _wide.STACKS)
            if in_halves:
                inner, up = last.in_features, held.get("up_global_scale")
                first = [part_of(first, 0, start, start + inner) for start in (0, inner)]
                if up is not None:
                    first[1].weight_third = up[place]
            yield expert, [*(first if in_halves else [first]), last]


def _layer(group: GroupedExperts, name: str, place: int) -> Any:
    w, static = group._stack(name)[place], group._buffers[f"{name}_input_scale"]
    if isinstance(w, Tensor):
        return wide_layer(w)
    return layer_of(
        w,
        activations=group.activations,
        input_scale=None if static is None else static.expand(len(group.down))[place],
        pow2_scales=group.pow2_scales,
        input_limit=group.input_limit,
    )
