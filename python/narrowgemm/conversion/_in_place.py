"""Quantises a model that is in memory."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from logging import getLogger
from typing import TypeVar

from torch.nn import Module

from narrowgemm._log import PerformanceWarning
from narrowgemm.conversion._choice import choose
from narrowgemm.conversion._readers import READERS, Reader
from narrowgemm.nn import _wide
from narrowgemm.nn._convert import (
    Format,
    install,
    largest_magnitude,
    quantize_experts,
    quantize_weight,
)
from narrowgemm.nn._module import QuantizedModule

M = TypeVar("M", bound=Module)


def quantize_(
    model: M,
    format: Format | None = None,
    *,
    skip: Sequence[str] = (),
    readers: Collection[Reader] = READERS,
) -> M:
    """Replace a model's linear layers and experts with quantised ones, on their own devices.

    It chooses the same layers as `narrowgemm quantize`, and logs which stay wide and why. Hooks on
    a replaced module move to the new one.

    Args:
        model: Any module that holds `torch.nn.Linear` layers, or a transformers model.
        format: "fp8-block", "fp8-channel", or "nvfp4" for the weights alone. By default block FP8,
            unless `readers` would misread this model in it.
        skip: More modules to keep wide, with all that they hold. A pattern is a run of whole parts
            of a dotted name, with shell wildcards: "down_proj", "layers.0", "layers.*.self_attn".
        readers: The programs whose needs count. `["narrowgemm"]` quantises all that we can run.

    Returns:
        `model`.

    Raises:
        ValueError: An argument or a weight is wrong. The model has not been changed.
    """
    choice = choose(model, format, skip, readers)
    if not choice.modules:
        done = any(isinstance(module, QuantizedModule) for module in model.modules())
        raise ValueError(f"the model {'is already quantised' if done else choice.why_empty()}")
    amaxes: dict[str, float] = defaultdict(float)
    for name, group in choice.scale_groups.items():
        own = (largest_magnitude(name, w) for w in _wide.weights_of(choice.modules[name]))
        amaxes[group] = max(amaxes[group], *own)
    for line in choice.warnings_of_experts():
        warnings.warn(line, PerformanceWarning, stacklevel=2)

    places = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        places[id(module)].append(name)
    for name, group in choice.scale_groups.items():
        wide = choice.modules.pop(name)  # Each wide weight is freed as soon as it is replaced.
        if _wide.is_linear(wide):
            bias = getattr(wide, "bias", None)
            module = quantize_weight(_wide.weight_of(wide), choice.format, amaxes[group], bias)
        else:
            module = quantize_experts(name, wide, choice.format)
        for place in places[id(wide)]:
            install(model, place, module)
    for reason, names in choice.reasons().items():
        getLogger("narrowgemm").warning("Left wide: %s, since %s", _wide.some(names), reason)
    return model
