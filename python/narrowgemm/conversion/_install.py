"""Puts quantised modules in the places of wide ones, and keeps all else that those had."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from narrowgemm.nn import QuantizedLinear, _mlp, _wide
from narrowgemm.nn._module import mixed

_MEMBERS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_OF_EVERY_MODULE = vars(Module()).keys()
# A class derived from `Linear` would lose its own use of these.
_OUR_NAMES = {
    *("activations", "input_scale", "pow2_scales", "input_limit", "spelling", "operand"),
    *("block_size", "offset", "weight_scale", "weight_scale_inv", "dequantize", "_dtype"),
}


def can_become_ours(linear: Module) -> bool:
    """Whether nothing has changed what a layer computes, as pruning or a new `forward` does."""
    is_whole = "weight" in linear._parameters and _wide.is_unpatched(linear)
    return is_whole and not any(hasattr(linear, name) for name in _OUR_NAMES)


def become(module: Any, ours: Module, dtype: torch.dtype) -> None:
    """Turn a wide module into `ours`. It keeps its hooks, and a linear layer its own class."""
    kind, state, own = type(ours), vars(module), type(module)
    if isinstance(ours, QuantizedLinear):
        ours._dtype = dtype
        if own is not torch.nn.Linear and not _wide.is_conv1d(module):
            bases = (kind, own) if _wide.multiplies_plainly(module) else (own, kind)
            kind = mixed(own.__name__, *bases)
        module._parameters.pop("weight", None)
    else:
        state.update({name: type(state[name])() for name in _MEMBERS})
    for name in _MEMBERS:
        state[name].update(vars(ours)[name])
    state.update({name: x for name, x in vars(ours).items() if name not in _OF_EVERY_MODULE})
    module.__class__ = kind
    if hook := state.pop("_hf_hook", None):  # accelerate's wrapper holds the old class's `forward`.
        from accelerate.hooks import add_hook_to_module

        del state["forward"], state["_old_forward"]
        add_hook_to_module(module, hook)


def successor(wide: Any, ours: Module) -> Module:
    """Return what `become` would make of `wide`, which stays as it is."""
    twin = object.__new__(type(wide))
    # The dictionaries of hooks are shared, so that their handles still remove them.
    vars(twin).update(vars(wide) | {name: vars(wide)[name].copy() for name in _MEMBERS})
    become(twin, ours, _wide.weights_of(wide)[0].dtype)
    return twin  # type: ignore[no-any-return]


def fuse_blocks(model: Module, layers: Iterable[str]) -> None:
    """Have transformers' MLP blocks around these layers call `mlp`.

    Others' blocks may do what no trial shows, such as count their calls.
    """
    for name in dict.fromkeys(name.rpartition(".")[0] for name in layers):
        block = model.get_submodule(name)
        if type(block).__module__.startswith("transformers."):
            _mlp.fuse(block)
