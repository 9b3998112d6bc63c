"""Runs a model's own MLP block as one call of `mlp`, where that is the same function."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as hooks

from narrowgemm._mlp import mlp
from narrowgemm._operand import Operand, tensors_of
from narrowgemm._steps import Activation
from narrowgemm.nn import _operands, _wide
from narrowgemm.nn._activations import identify
from narrowgemm.nn._layers import has_operand, joined
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import mixed


@dataclass
class _Call:
    """The arguments of `mlp`, and all that they were made from."""

    gate_up: Operand
    down: Operand
    options: dict[str, Any]
    children: list[tuple[str, Any]]
    tensors: list[tuple[dict[str, Any], str, Tensor | None]]

    def is_current(self, block: Module) -> bool:
        """Whether the block is as it was, and no one is watching its layers."""
        if block.training or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            return False
        modules: dict[str, Any] = block._modules
        for name, child in self.children:
            if modules[name] is not child or child._forward_hooks or child._forward_pre_hooks:
                return False
            if "forward" in child.__dict__:
                return False
        return self.holds_the_same()

    def holds_the_same(self) -> bool:
        """Whether the layers still have these tensors."""
        for holder, name, tensor in self.tensors:  # noqa: SIM110 (A generator costs more.)
            if holder[name] is not tensor:
                return False
        return True


class _Fused(Module):
    """Precedes the class of a block, whose own `forward` serves whenever `mlp` cannot."""

    _layer_names: list[str]
    """The gate and the up projection or both as one, and then down."""
    _activation: Activation
    _call: _Call | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call is not None and len(args) == 1 and not kwargs and call.is_current(self):
            return mlp(args[0], call.gate_up, call.down, **call.options)
        return super().forward(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._call is None or not self._call.holds_the_same():
            _prepare(self)
        return self


def fuse(block: Any) -> None:
    """Make a block call `mlp`, if a trial of its `forward` shows that it is one."""
    layers = {name: x for name, x in block._modules.items() if isinstance(x, torch.nn.Linear)}
    others = [x for name, x in block._modules.items() if x is not None and name not in layers]
    if len(layers) not in (2, 3) or isinstance(block, _Fused) or "forward" in vars(block):
        return
    if block._parameters or block._buffers or any(x.state_dict() or x._modules for x in others):
        return
    if len(layers) == 3 and any(x.bias is not None for x in layers.values()):
        return  # A change to either of two joined parameters would go unseen.
    if all(map(_is_fusable, layers.values())) and (found := _recognise(block, layers)):
        kind: type = type(block)
        block.__class__ = mixed(kind.__name__, _Fused, kind)
        block._layer_names, block._activation = found
        block.register_load_state_dict_post_hook(_prepare)
        _prepare(block)


def _is_fusable(layer: Any) -> bool:
    return has_operand(layer) and layer._is_plain and type(layer).forward is QuantizedLinear.forward


def _recognise(block: Module, layers: dict[str, Any]) -> tuple[list[str], Activation] | None:
    """Put numbers in place of the first layers' results, and see what reaches the last."""
    for last in layers:
        firsts = [name for name in layers if name != last]
        widths = [layers[name].out_features for name in firsts]
        for names in (firsts, firsts[::-1])[: len(firsts)] if len({*widths}) == 1 else ():
            trial = _Trial(block, names, last, layers[names[0]].in_features)
            if activation := identify(trial, sum(widths), block):
                return [*names, last], activation
    return None


@dataclass
class _Trial:
    """What a block does between its layers. It raises if the block does anything else."""

    block: Module
    firsts: list[str]
    last: str
    width: int

    def __call__(self, hidden: Tensor) -> Tensor:
        twin, seen = _wide.stand_in(self.block), []
        x, out = torch.ones(2, 1, len(hidden), self.width, dtype=hidden.dtype).unbind()
        parts = hidden[None].chunk(len(self.firsts), dim=-1)
        for name, child in twin._modules.items():
            twin._modules[name] = child and _wide.stand_in(child)

        def layer(name: str, result: Tensor, given: Tensor) -> Tensor:
            seen.append((name, given))
            return result

        for name, result in (*zip(self.firsts, parts, strict=True), (self.last, out)):
            twin._modules[name] = functools.partial(layer, name, result)
        is_direct = twin.forward(x) is out and bool((x == 1).all() and (out == 1).all())
        inputs = dict(seen)
        if not is_direct or len(seen) != len(parts) + 1:
            raise ValueError
        if any(inputs[name] is not x for name in self.firsts):
            raise ValueError
        return inputs[self.last][0]


@torch.inference_mode(False)
@torch.no_grad()
def _prepare(block: Any, *_: object) -> None:
    """Join the gate and the up projection, and leave each a view of its half."""
    # PEFT wraps a layer for as long as it has an adapter.
    members = {
        name: getattr(x, "base_layer", x) for name, x in block._modules.items() if x is not None
    }
    *firsts, down = layers = [members[name] for name in block._layer_names]
    old, block._call = block._call, None
    if not all(map(_is_fusable, layers)) or len({x.weight_codes.device for x in layers}) > 1:
        return
    treatments = {(x.activations, x.pow2_scales, x.input_scale is None) for x in layers}
    whole = None if down.weight_codes.is_meta or len(treatments) > 1 else joined(firsts)
    if whole is None:
        return
    if old and old.holds_the_same() and whole is not firsts[0]:
        # New values were loaded in place. A captured graph holds the addresses, so they stay.
        for own, new in zip(tensors_of(old.gate_up), tensors_of(whole.operand), strict=True):
            own.copy_(new)
        block._call = old
        return
    if len(firsts) > 1:
        for name in ("weight_codes", "weight_scales", "weight_third"):
            _share(whole, firsts, name)
    options = {
        "activation": block._activation,
        "gate_up_bias": whole.bias,
        "down_bias": down.bias,
        "activations": down.activations,
        "gate_up_input_scale": whole.input_scale,
        "down_input_scale": down.input_scale,
        "pow2_scales": down.pow2_scales,
    }
    holders = [holder for x in layers for holder in (x._buffers, x._parameters)]
    tensors = [(holder, name, tensor) for holder in holders for name, tensor in holder.items()]
    block._call = _Call(whole.operand, down.operand, options, list(members.items()), tensors)


def _share(whole: Module, parts: list[Any], name: str) -> None:
    both, halves = getattr(whole, name), [getattr(part, name) for part in parts]
    if both is None or not both.ndim or both.numel() != sum(map(torch.numel, halves)):
        return
    for part, own, view in zip(parts, halves, both.view(2, -1), strict=True):
        if torch.equal(_operands.bits(own).flatten(), _operands.bits(view)):
            setattr(part, name, view.view(own.shape))
