"""Quantises a wide module's weights, and puts the result in its place."""

from typing import Any, Literal, NoReturn, get_args

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._errors import UnsupportedError
from narrowgemm.nn import _wide
from narrowgemm.nn._block_linear import Fp8BlockLinear
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._nvfp4_linear import Nvfp4Linear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear
from narrowgemm.rounding import round_weight

Format = Literal["fp8-block", "fp8-channel", "nvfp4"]
FORMATS: tuple[Format, ...] = get_args(Format)

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def largest_magnitude(name: str, weight: Tensor) -> float:
    """Return amax, and refuse a weight for which it is not finite."""
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device, as when offloaded; it has no values")
    amax = float(torch.stack(weight.aminmax()).abs().max())
    if not amax <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} holds NaN or an infinity; weights should be finite")
    return amax


def quantize_weight(
    weight: Tensor, format: Format, amax: float, bias: Tensor | None = None
) -> QuantizedLinear:
    """Make a layer of `[N, K]` values. `amax`, their largest or more, sets NVFP4's global scale."""
    w = round_weight(weight, format, amax)
    if format == "fp8-block":
        return Fp8BlockLinear(w.codes, w.scale, bias)
    if format == "fp8-channel":
        return Fp8ScaledLinear(w.codes, w.scale, bias)
    assert w.global_scale is not None
    return Nvfp4Linear(w.codes, w.scale.view(torch.float8_e4m3fn), w.global_scale.view(1), bias)


def quantize_experts(name: str, wide: Any, format: Format) -> Module:
    """Make a layer of experts. Each expert's gate and up projection share a global scale."""

    def layers(stack: str, expert: int, weight: Tensor, parts: int) -> list[Module]:
        amax, bias = largest_magnitude(name, weight), _wide.bias_of(wide, stack, expert)
        if bias is not None:
            return [quantize_weight(weight, format, amax, bias)]
        return [quantize_weight(part, format, amax) for part in weight.chunk(parts)]

    gate_up, down = _wide.stacks_of(wide)
    # Checkpoints hold the gate and the up projection apart, each with blocks of its own.
    return _wide.replace_experts(
        wide,
        [layers("gate_up_proj", e, weight, 2) for e, weight in enumerate(gate_up)],
        [layers("down_proj", e, weight, 1)[0] for e, weight in enumerate(down)],
    )


def _refuse_to_save(*_arguments: object, **_options: object) -> NoReturn:
    raise UnsupportedError(
        "save_pretrained would write narrowgemm's layers in a form that other programs misread; "
        "write a checkpoint with `narrowgemm quantize`, or save the model's state_dict"
    )


def install(model: Any, name: str, module: Module) -> None:
    """Put a quantised module in the place of a wide one."""
    wide = model.get_submodule(name)
    for hooks in _HOOKS:  # The same dictionaries, so that the hooks' handles still remove them.
        setattr(module, hooks, getattr(wide, hooks))
    model.set_submodule(name, module.train(wide.training))
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _refuse_to_save
