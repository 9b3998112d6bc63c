"""What a checkpoint's scheme must also say, so that transformers reads it right."""

import copy
from collections.abc import Collection
from typing import Any

import torch

from narrowgemm.checkpoints._describe import describe
from narrowgemm.conversion._names import StoredNames
from narrowgemm.nn import _wide

PACKED = ("nvfp4", "mxfp4", "int4")
"""The formats in which a stored layer has no `weight`."""


def add_hints(settings: dict[str, Any], model: Any, names: Collection[str], format: str) -> None:
    """Complete the `settings` of a wide model on the meta device, with these modules quantised."""
    modules = [model.get_submodule(name) for name in names]
    linears = [module for module in modules if _wide.is_linear(module)]
    # It has no FP8 form of other classes, and on a GPU would keep their codes.
    lacks_form = format == "fp8-block" and any(type(x) is not torch.nn.Linear for x in linears)
    if format == "fp8-block" and _misses_a_wide_layer(model, names):
        settings["dequantize"] = True
    if lacks_form or (format in PACKED and _initialises_weights(model, names)):
        settings["dequantize"] = True
    # It decodes whatever it rearranges by the first group that names experts, and under a packed
    # one drops wide weights. This group is for no layer.
    if format in PACKED and len(linears) == len(modules) and StoredNames(model).rearranged():
        (group,) = describe("fp8-channel", (), {})["config_groups"].values()
        settings["config_groups"]["wide_experts"] = group | {"targets": ["re:no experts$"]}


def _misses_a_wide_layer(model: Any, names: Collection[str]) -> bool:
    """It renames the list of wide layers, and on a GPU takes any that it then lacks for FP8."""
    stored = StoredNames(model)

    def is_found(name: str) -> bool:
        listed = (stored.renamed(f"{x}.") for x in (name, stored.stored(name)))
        return any(f"{name}.".startswith(x) or f"{name}.".endswith(x) for x in listed)

    wide = (x for x, m in model.named_modules() if type(m) is torch.nn.Linear and x not in names)
    return not all(map(is_found, wide))


def _initialises_weights(model: Any, names: Collection[str]) -> bool:
    """Whether the family's initialisation fails on layers without a `weight`."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        module._is_hf_initialized = False
        if name in names and _wide.is_linear(module):
            del module.weight
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError:
        return True
    return False
