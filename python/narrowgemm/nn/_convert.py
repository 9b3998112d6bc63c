"""Quantises weights and whole models. Checkpoints are written by the same rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NoReturn, TypeVar, get_args

import torch
from torch import Tensor
from torch.nn import Module

from narrowgemm._nvfp4 import BLOCK as NVFP4_BLOCK
from narrowgemm._nvfp4 import quantize_nvfp4
from narrowgemm._quantize import quantize_fp8
from narrowgemm.nn import _wide
from narrowgemm.nn._block_linear import Fp8BlockLinear
from narrowgemm.nn._linear import QuantizedLinear
from narrowgemm.nn._module import QuantizedModule
from narrowgemm.nn._nvfp4_linear import Nvfp4Linear
from narrowgemm.nn._scaled_linear import Fp8ScaledLinear

Format = Literal["fp8-block", "fp8-channel", "nvfp4"]
FORMATS: tuple[Format, ...] = get_args(Format)

M = TypeVar("M", bound=Module)

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_HEADS_AND_ROUTERS = re.compile(
    r"(^|\.)(lm_head|embed_out|head|score|classifier|gate|router|shared_expert_gate)(\.|$)"
)
# Engines run each of these groups as one product, with one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def largest_magnitude(name: str, weight: Tensor) -> float:
    """Return amax, and refuse a weight for which it is not finite."""
    amax = float(torch.stack(weight.aminmax()).abs().max())
    if not amax <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} holds NaN or an infinity; weights should be finite")
    return amax


def share_within_groups(amaxes: Mapping[str, float]) -> dict[str, float]:
    """Give each layer, by name, the largest amax among those that engines fuse it with."""

    def group_of(name: str) -> tuple[str, str]:
        parent, _, leaf = name.rpartition(".")
        return parent, next((group[0] for group in _FUSED if leaf in group), leaf)

    largest: dict[tuple[str, str], float] = defaultdict(float)
    for name, amax in amaxes.items():
        largest[group_of(name)] = max(largest[group_of(name)], amax)
    return {name: largest[group_of(name)] for name in amaxes}


def quantize_weight(
    weight: Tensor, format: Format, amax: float, bias: Tensor | None = None
) -> QuantizedLinear:
    """Make a layer of `[N, K]` values. `amax`, their largest or more, sets NVFP4's global scale."""
    weight = weight.float() if weight.dtype == torch.float64 else weight
    if format == "fp8-block":
        return Fp8BlockLinear(*quantize_fp8(weight, "block"), bias)
    if format == "fp8-channel":
        return Fp8ScaledLinear(*_quantize_channels(weight), bias)
    ratio = min(_E4M3_MAX * _E2M1_MAX / amax, torch.finfo(torch.float32).max) if amax else 1.0
    global_scale = weight.new_full((1,), ratio, dtype=torch.float32)
    codes, scale = quantize_nvfp4(weight, global_scale, layout="linear")
    return Nvfp4Linear(codes, scale.view(torch.float8_e4m3fn), global_scale, bias)


def _quantize_channels(weight: Tensor) -> tuple[Tensor, Tensor]:
    """compressed-tensors keeps scales in the model's dtype, so they are rounded up to it first."""
    amax = weight.abs().amax(dim=1, keepdim=True).float()
    # On CUDA, torch divides by a plain number through its reciprocal, which gives other bits.
    exact = amax / amax.new_tensor(_E4M3_MAX)
    scale = exact.to(weight.dtype)
    scale = torch.where(scale < exact, scale.nextafter(scale.new_tensor(torch.inf)), scale)
    scale = torch.where(exact == 0, 1, scale.float())
    return (weight / scale).to(torch.float8_e4m3fn), scale


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(
    model: Module,
    format: Format,
    skip: Sequence[str],
    aliases: Mapping[str, Iterable[str]] | None = None,
) -> dict[str, Module]:
    """Return the modules to quantise, by name. `skip` also applies to a module's `aliases`."""
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it should be one of {', '.join(FORMATS)}")
    modules = dict(model.named_modules())
    names = {name: [name, *(aliases or {}).get(name, ())] for name in modules}
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        found = {name for name in names if any(_matches(alias, pattern) for alias in names[name])}
        if not found:
            raise ValueError(f"the pattern {pattern!r} to skip matches no module's name")
        skipped |= found
    head = getattr(model, "get_output_embeddings", lambda: None)()
    embeddings = {id(m.weight) for m in modules.values() if isinstance(m, torch.nn.Embedding)}

    chosen = {}
    for name, module in modules.items():
        if not name or name in skipped or module is head or _HEADS_AND_ROUTERS.search(name):
            continue
        weights = _weights(module) if id(getattr(module, "weight", 0)) not in embeddings else []
        step = NVFP4_BLOCK if format == "nvfp4" else 1
        if weights and all(w.numel() and w.shape[-1] % step == 0 for w in weights):
            chosen[name] = module
    return chosen


def _weights(module: Module) -> list[Tensor]:
    if _wide.is_linear(module):
        return [_wide.weight_of(module)]
    return list(_wide.stacks_of(module)) if _wide.is_experts(module) else []


def _quantize_experts(name: str, wide: Any, format: Format) -> Module:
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
    raise RuntimeError(
        "save_pretrained would write narrowgemm's layers in a form that other programs misread; "
        "write a checkpoint with `narrowgemm quantize`, or save the model's state_dict"
    )


def install(model: Any, name: str, module: Module) -> None:
    """Put a quantised module in the place of a wide one."""
    model.set_submodule(name, module.train(model.get_submodule(name).training))
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = _refuse_to_save


def quantize_(model: M, format: Format = "fp8-block", *, skip: Sequence[str] = ()) -> M:
    """Replace a model's linear layers and experts with quantised ones, on their own devices.

    Heads, embeddings and routers stay wide, and so do layers whose K is no multiple of 16 in NVFP4.

    Args:
        model: Any module that holds `torch.nn.Linear` layers, or a transformers model.
        format: "fp8-block", "fp8-channel", or "nvfp4" for the weights alone.
        skip: More modules to keep wide, with all that they hold. A pattern is a run of whole parts
            of a dotted name, with shell wildcards: "down_proj", "layers.0", "layers.*.self_attn".

    Returns:
        `model`.

    Raises:
        ValueError: An argument or a weight is wrong. The model has not been changed.
    """
    chosen = select(model, format, skip)
    if not chosen:
        done = any(isinstance(module, QuantizedModule) for module in model.modules())
        reason = "is already quantised" if done else f"holds no layer to quantise as {format}"
        raise ValueError(f"the model {reason}")
    amaxes = share_within_groups(
        {name: max(largest_magnitude(name, w) for w in _weights(m)) for name, m in chosen.items()}
    )
    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[id(module)].append(name)
    for name, amax in amaxes.items():
        wide: Any = chosen.pop(name)  # Each wide weight is freed as soon as it is replaced.
        if _wide.is_linear(wide):
            module = quantize_weight(_wide.weight_of(wide), format, amax, wide.bias)
        else:
            module = _quantize_experts(name, wide, format)
        for place in places[id(wide)]:
            install(model, place, module)
    return model
