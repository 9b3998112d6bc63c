"""Recognises the unquantised modules that ours can replace, without importing transformers."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._operand import Operand
from narrowgemm.nn._block_linear import BLOCK, Fp8BlockLinear
from narrowgemm.nn._experts import DealtExperts, Fp8Experts, LinearExperts, swiglu
from narrowgemm.nn._grouped_experts import GroupedExperts
from narrowgemm.nn._nvfp4_linear import Nvfp4Linear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear

STACKS = ("gate_up_proj", "down_proj")
# The names of one expert's gate, up and down projections, where a checkpoint holds them apart.
EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_EXPERT_TENSORS = {*STACKS, *(f"{name}_bias" for name in STACKS)}


def is_conv1d(module: Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: Module) -> bool:
    """Subclasses are left out, since they compute something else or have their weight read."""
    return type(module) is torch.nn.Linear or is_conv1d(module)


def is_plain_linear(module: Module) -> bool:
    """Whether nothing has changed what the layer computes, as pruning or a new `forward` does."""
    is_patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")
    return is_linear(module) and "weight" in module._parameters and not is_patched


def weight_of(linear: Any) -> Tensor:
    """Return a linear layer's weight as `[N, K]`."""
    weight: Tensor = linear.weight.detach()
    return weight.T if is_conv1d(linear) else weight


def is_experts(module: Any) -> bool:
    """Whether it is transformers' module of stacked, gated experts."""
    return (
        all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in STACKS)
        and module.state_dict().keys() <= _EXPERT_TENSORS
        and (hasattr(module, "_apply_gate") or _is_dealt(module))
        and not getattr(module, "has_post_expert_norm", False)
        and len(module.gate_up_proj) == len(module.down_proj)
    )


def has_single_form(experts: Module) -> bool:
    """Whether each expert is three plain matrices, which a checkpoint can hold apart."""
    return not hasattr(experts, "down_proj_bias") and getattr(experts, "is_concatenated", True)


def _is_dealt(module: Module) -> bool:
    return hasattr(module, "act_fn") and len(inspect.signature(module.forward).parameters) == 1


def stacks_of(experts: Any) -> tuple[Tensor, Tensor]:
    """Return the weights as `[E, 2 * I, H]` and `[E, H, I]`."""
    gate_up, down = experts.gate_up_proj.detach(), experts.down_proj.detach()
    upright = gate_up.shape[1:] == (2 * down.shape[2], down.shape[1])
    return (gate_up, down) if upright else (gate_up.mT, down.mT)


def count_of(experts: Module) -> int:
    """Return how many experts a module of any form holds, as far as that shows."""
    stacks = (len(weight) for weight in experts.parameters() if weight.ndim == 3)
    return max(stacks, default=getattr(experts, "num_experts", 1))


def weights_of(module: Module) -> list[Tensor]:
    """Return the weights of a linear layer or of experts, each with K last."""
    return [weight_of(module)] if is_linear(module) else list(stacks_of(module))


def bias_of(experts: Module, stack: str, expert: int) -> Tensor | None:
    """Return one expert's bias for one of `STACKS`, if it has any."""
    biases: Tensor | None = getattr(experts, f"{stack}_bias", None)
    return None if biases is None else biases[expert].detach().clone()


def replace_experts(
    wide: Module, gate_up: Sequence[Sequence[Module]], down: Sequence[Module]
) -> Module:
    """Return the fastest module that does what `wide` does, with these layers as its weights."""
    activation = _activation(wide)
    if _is_dealt(wide):
        return DealtExperts(gate_up, down, activation)
    layers = [*(part for parts in gate_up for part in parts), *down]
    is_uniform = len({type(layer) for layer in layers}) == 1 and all(map(_is_stackable, layers))
    if is_uniform and has_activation(wide, swiglu):
        last = [[layer] for layer in down]
        if not isinstance(layers[0], Nvfp4Linear):
            return Fp8Experts(*_stack(gate_up), *_stack(last))
        if all(map(_share_global_scale, gate_up)):
            return GroupedExperts(_stack_nvfp4(gate_up), _stack_nvfp4(last))
    return LinearExperts(gate_up, down, activation)


def runs_one_by_one(wide: Module) -> bool:
    """Whether a module is experts that have no grouped kernel once we have quantised them."""
    if not is_experts(wide):
        return False
    return not has_single_form(wide) or _is_dealt(wide) or not has_activation(wide, swiglu)


def one_by_one(names: Sequence[str]) -> str:
    """Word the warning of such experts."""
    return (
        f"narrowgemm runs the experts in {some(names)} one by one, which is slow; "
        "a grouped kernel needs SwiGLU, no bias, and either FP8 with dynamic activations, or NVFP4 "
        "with 16-bit activations and one global scale for an expert's gate and up projections"
    )


def some(names: Sequence[str]) -> str:
    """Name the first of several modules."""
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def has_activation(wide: Module, activation: Callable[[Tensor], Tensor]) -> bool:
    """Whether experts apply this function to their gate and up projections."""
    # Large values reveal a clamp.
    width = stacks_of(wide)[0].shape[1]
    probe = torch.linspace(-1, 1, 7 * width, device="cpu").view(width, 7).T ** 3 * 1000
    return torch.allclose(_activation(wide)(probe), activation(probe))


def _gate(act_fn: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return act_fn(gate) * up


def _activation(wide: Any) -> Callable[[Tensor], Tensor]:
    if not hasattr(wide, "_apply_gate"):
        return functools.partial(_gate, wide.act_fn)
    # The method needs its module's settings, but should not keep the weights alive.
    shell = copy.copy(wide)
    shell._parameters = {}
    return functools.partial(type(wide)._apply_gate, shell)


def _is_stackable(layer: Any) -> bool:
    if type(layer) is Nvfp4Linear:
        return layer.bias is None and layer.input_global_scale is None
    # Their subclasses treat activations in other ways.
    if type(layer) not in (Fp8BlockLinear, Fp8ScaledLinear):
        return False
    if isinstance(layer, Fp8BlockLinear) and (layer.block_size[1] != BLOCK or layer.offset[1]):
        return False
    return layer.bias is None and layer.input_scale is None


def _stack(experts: Sequence[Sequence[Any]]) -> tuple[Tensor, Tensor]:
    """Join each expert's parts by rows. Where a block restarts early, every row gets its scales."""
    in_blocks = all(
        isinstance(part, Fp8BlockLinear)
        and part._grid(0) == (BLOCK, 0)
        and (part is parts[-1] or part.out_features % BLOCK == 0)
        for parts in experts
        for part in parts
    )
    layers = [part for parts in experts for part in parts]
    codes = torch.cat([layer.weight.view(torch.uint8) for layer in layers])
    scales = torch.cat([x.weight_scale_inv if in_blocks else x._row_scales() for x in layers])
    count = (len(experts), -1)
    return codes.view(torch.float8_e4m3fn).unflatten(0, count), scales.unflatten(0, count)


def _share_global_scale(parts: Sequence[Any]) -> bool:
    return all(torch.equal(x.weight_global_scale, parts[0].weight_global_scale) for x in parts)


def _stack_nvfp4(experts: Sequence[Sequence[Any]]) -> Operand:
    """Join each expert's parts by rows, which only linear scales allow."""
    layers, count = [part for parts in experts for part in parts], (len(experts), -1)
    return Operand(
        torch.cat([layer.weight_packed for layer in layers]).unflatten(0, count),
        torch.cat([x._linear_scale().view(torch.uint8) for x in layers]).unflatten(0, count),
        "nvfp4",
        global_scale=torch.cat([parts[0].weight_global_scale for parts in experts]),
        scale_layout="linear",
    )
