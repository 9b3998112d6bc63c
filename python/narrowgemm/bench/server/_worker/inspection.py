"""Finds out, from an engine's own objects, what runs each quantised layer."""

import re
from collections import Counter
from typing import Any

import torch
from torch import nn


def _kernel(method: object) -> str:
    """Return the name of the kernel that a method has chosen, or else the method's."""
    held = [x for name, x in vars(method).items() if re.search("^kernel|linear|experts_cls", name)]
    names = [(x if isinstance(x, type) else type(x)).__name__ for x in held]
    return next((x for x in names if re.search("Kernel|Experts", x)), type(method).__name__)


def facts(model: nn.Module, device: torch.device) -> dict[str, Any]:
    """Return the quantised `layers`, counted by name, and whether the GPU has `room` for more."""
    layers: Counter[tuple[str, str, bool]] = Counter()
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if method is None or "Unquantized" in type(method).__name__:
            continue
        if any("weight" in name for name, _ in module.named_parameters(recurse=False)):
            ours = type(method).__module__.startswith("narrowgemm.")
            kernel = _kernel(method if ours else getattr(module, "scheme", None) or method)
            layers[re.sub(r".*\.\d+\.", "", path), kernel, ours] += 1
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
