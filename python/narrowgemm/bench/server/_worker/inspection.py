"""Finds out, from an engine's own objects, what runs each quantised layer."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn

_DEPTH = 4


def _ours(holder: object, depth: int) -> str | None:
    """Return the name of the nearest class of ours among an object and those that it holds."""
    kind = holder if isinstance(holder, type) else type(holder)
    if str(kind.__module__).partition(".")[0] == "narrowgemm":
        return kind.__name__
    if depth == 0 or isinstance(holder, (type, nn.Module, torch.Tensor)):
        return None
    # A configuration is shared with layers that may not be ours.
    held = (x for name, x in getattr(holder, "__dict__", {}).items() if "config" not in name)
    return next(filter(None, (_ours(each, depth - 1) for each in held)), None)


def _engines_own(method: object) -> str:
    """Return the name of the kernel that a method has chosen, or else the method's."""
    held = [x for name, x in vars(method).items() if re.search("^kernel|linear|experts_cls", name)]
    names = [(x if isinstance(x, type) else type(x)).__name__ for x in held]
    return next((x for x in names if re.search("Kernel|Experts", x)), type(method).__name__)


def facts(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Return the quantised `layers`, counted by name, and whether the GPU has `room` for more."""
    layers: Counter[tuple[str, str, bool]] = Counter()
    for path, module in model.named_modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if method is None or "Unquantized" in type(method).__name__:
            continue
        if any("weight" in name for name, _ in module.named_parameters(recurse=False)):
            ours = _ours(method, _DEPTH)
            layers[re.sub(r".*\.\d+\.", "", path), ours or _engines_own(method), bool(ours)] += 1
    room = True
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[0] > 1.25 * torch.cuda.max_memory_reserved(device)
    return {
        "layers": [
            {"name": name, "count": count, "kernel": kernel, "ours": is_ours}
            for (name, kernel, is_ours), count in layers.items()
        ],
        "room": room,
    }
