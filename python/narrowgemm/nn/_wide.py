"""Recognises the unquantised modules that ours can replace, without importing transformers."""

import copy
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from narrowgemm._steps import Activation
from narrowgemm.nn._activations import identify
from narrowgemm.nn._module import QuantizedModule

STACKS = ("gate_up_proj", "down_proj")
# The names of one expert's gate, up and down projections, where a checkpoint holds them apart.
EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_verdicts: "weakref.WeakKeyDictionary[Module, bool]" = weakref.WeakKeyDictionary()


def is_conv1d(module: Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: Module) -> bool:
    """Whether it is a wide linear layer, or of a class derived from one."""
    is_wide = isinstance(module, torch.nn.Linear) and not isinstance(module, QuantizedModule)
    return is_wide or is_conv1d(module)


def is_unpatched(module: Module) -> bool:
    """Whether it computes what its class says, which a new `forward` would change."""
    return "forward" not in vars(module) or hasattr(module, "_hf_hook")


def multiplies_plainly(linear: Any) -> bool:
    """Whether a linear layer's class does nothing but the product, as a trial on numbers shows."""
    if type(linear).forward is torch.nn.Linear.forward or is_conv1d(linear):
        return True
    if linear._modules or linear._buffers or linear._parameters.keys() - {"weight", "bias"}:
        return False
    with torch.device("cpu"), torch.no_grad():
        x, weight, unit = _random((2, 3, 32), (16, 32), (16,))
        x, bias = x * 1000, None if linear.bias is None else unit * 1000
        small = stand_in(linear, weight=weight, bias=bias)
        small.out_features, small.in_features = weight.shape
        return _gives(lambda: small.forward(x), torch.nn.functional.linear(x, weight, bias))


def weight_of(linear: Any) -> Tensor:
    """Return a linear layer's weight as `[N, K]`."""
    weight: Tensor = linear.weight.detach()
    return weight.T if is_conv1d(linear) else weight


def stack_names(experts: Module) -> tuple[str, str]:
    """Return the names of the weights of experts, with or without a gate."""
    return STACKS if has_gate(experts) else ("up_proj", "down_proj")


def has_gate(experts: Module) -> bool:
    """Whether the first weights have two rows for each input of the second."""
    return bool(getattr(experts, "has_gate", True))


def is_experts(module: Any) -> bool:
    """Whether it is a module of stacked wide experts, whose own `forward` computes what ours do."""
    if "down_proj" not in module._parameters and module not in _verdicts:
        return False
    if module not in _verdicts:
        names = stack_names(module)
        _verdicts[module] = (
            all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in names)
            and module.state_dict().keys() <= {*names, *(f"{name}_bias" for name in names)}
            and len(getattr(module, names[0])) == len(module.down_proj)
            and is_unpatched(module)
            and _computes_as_ours(module)
        )
    return _verdicts[module] and not isinstance(module, QuantizedModule)


def has_single_form(experts: Module) -> bool:
    """Whether each expert is plain matrices, which other programs can read apart."""
    return not hasattr(experts, "down_proj_bias") and getattr(experts, "is_concatenated", True)


def parts_of(experts: Module) -> tuple[str, ...]:
    """Return the names of one expert's matrices, where they are stored apart."""
    return EXPERT_PARTS if has_gate(experts) and has_single_form(experts) else stack_names(experts)


def is_dealt(experts: Module) -> bool:
    """Whether it takes no routing, but a run of rows for each expert."""
    return len(inspect.signature(type(experts).forward).parameters) == 2


def stacks_of(experts: Any) -> tuple[Tensor, Tensor]:
    """Return the weights as `[E, 2 * I, H]`, or `[E, I, H]` without a gate, and `[E, H, I]`."""
    first, down = (getattr(experts, name).detach() for name in stack_names(experts))
    return (first.mT, down.mT) if is_transposed(experts) else (first, down)


def is_transposed(experts: Any) -> bool:
    """Whether the stacks hold `[K, N]` matrices."""
    if not has_gate(experts):
        return bool(getattr(experts, "is_transposed", False))
    _, hidden, inner = experts.down_proj.shape
    return bool(experts.gate_up_proj.shape[1:] != (2 * inner, hidden))


def count_of(experts: Module) -> int:
    """Return how many experts a module of any form holds, as far as that shows."""
    stacks = (len(weight) for weight in experts.parameters() if weight.ndim == 3)
    return max(stacks, default=getattr(experts, "num_experts", 1))


def weights_of(module: Module) -> list[Tensor]:
    """Return the weights of a linear layer or of experts, each with K last."""
    return [weight_of(module)] if is_linear(module) else list(stacks_of(module))


def bias_of(experts: Module, stack: str, expert: int) -> Tensor | None:
    """Return one expert's bias for one of its `stack_names`, if it has any."""
    biases: Tensor | None = getattr(experts, f"{stack}_bias", None)
    return None if biases is None else biases[expert].detach().clone()


def activation_of(experts: Module) -> "_Between":
    """Return the function between the GEMMs of wide experts. It does not keep their weights."""
    return _Between(stand_in(experts))


@dataclass
class _Between:
    owner: Any

    def __call__(self, x: Tensor) -> Any:
        if not has_gate(self.owner):
            return self.owner.act_fn(x)
        if hasattr(self.owner, "_apply_gate"):
            return self.owner._apply_gate(x)
        gate, up = x.chunk(2, dim=-1)
        return self.owner.act_fn(gate) * up


def known_activation(experts: Module) -> Activation | None:
    """Return the activation of wide experts, if `moe` has it."""
    function = activation_of(experts)
    return identify(function, stacks_of(experts)[0].shape[1], function.owner)


def some(names: Sequence[str]) -> str:
    """Name the first of several modules."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def stand_in(module: Module, **parameters: Tensor | None) -> Any:
    """Return a module of the same class and settings, with these parameters and no hooks."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        if name not in ("forward", "_old_forward", "_hf_hook"):
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else value
    twin._modules, twin.training = copy.copy(module._modules), False
    twin._parameters = {
        name: None if value is None else Parameter(value, requires_grad=False)
        for name, value in parameters.items()
    }
    return twin


def _random(*shapes: Sequence[int]) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=random, dtype=torch.float32) for shape in shapes]


def _gives(call: Any, expected: Tensor) -> bool:
    try:
        with torch.autocast("cpu", enabled=False):
            out = call()
        return out.shape == expected.shape and bool(
            ((out - expected).norm(dim=-1) <= 1e-4 * expected.norm(dim=-1)).all()
        )
    except Exception:  # It takes other arguments, or needs its real sizes.
        return False


def _computes_as_ours(experts: Any) -> bool:
    """Run the module's own `forward` on a few small experts, beside our formula."""
    (_, hidden, inner), names = stacks_of(experts)[1].shape, stack_names(experts)
    count, i = 3, 16
    h = {inner: i, 2 * inner: 2 * i}.get(hidden, 3 * i)
    n, sizes = (1 + has_gate(experts)) * i, {hidden: h, inner: i, 2 * inner: 2 * i}
    with torch.device("cpu"), torch.no_grad():
        x, shares, *stacks = _random((count, 4, h), (12, 2), (count, n, h), (count, h, i))
        x = x * torch.tensor([0, 0.1, 1, 30], dtype=torch.float32)[:, None]
        weights = {
            name: w.mT.contiguous() if is_transposed(experts) else w
            for name, w in zip(names, stacks, strict=True)
        }
        biases = zip(names, _random((count, n), (count, h)), strict=True)
        weights |= {f"{x}_bias": b for x, b in biases if f"{x}_bias" in experts._parameters}
        small = stand_in(experts, **weights)
        for name, value in vars(small).items():
            if type(value) is int and name.endswith(("_size", "_dim")):
                vars(small)[name] = sizes.get(value, value)
        small.num_experts, x = count, x.flatten(0, 1)
        ids = torch.stack([torch.arange(12) // 4, (torch.arange(12) // 4 + 1) % count], dim=1)
        if is_dealt(experts):
            ids, shares = ids[:, :1], torch.ones_like(shares[:, :1])

        def layer(stage: int, rows: Tensor) -> Tensor:
            out = (stacks[stage][ids.flatten()] @ rows[:, :, None]).squeeze(2)
            bias = weights.get(f"{names[stage]}_bias")
            return out if bias is None else out + bias[ids.flatten()]

        try:
            rows = layer(1, activation_of(small)(layer(0, x.repeat_interleave(ids.shape[1], 0))))
        except Exception:  # It has no such function, or one that needs its real sizes.
            return False
        expected = (rows.view(*ids.shape, h) * shares[:, :, None]).sum(dim=1)
        if is_dealt(experts) and expected[::4].any():  # We pass over rows of zeros.
            return False
        # transformers wraps it, to choose among implementations that should all equal it.
        forward = inspect.unwrap(type(experts).forward)
        routing = () if is_dealt(experts) else (ids, shares)
        return _gives(lambda: forward(small, x, *routing), expected)
