"""Writes `quantization_config`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from narrowgemm.nn._wide import EXPERT_PARTS


def describe(
    format: str, wide: Collection[str], experts: Mapping[str, tuple[int, Collection[str]]]
) -> dict[str, Any]:
    """Return the `quantization_config` of one of our formats.

    Args:
        format: The format's name.
        wide: The layers that stay wide, under every name that a reader may ask about.
        experts: Likewise the layers of experts, with their counts and their projections' names.
            Engines ask about an expert's projection, also where the file holds a stack.
    """

    def each_expert(most: int | None) -> set[str]:
        return {
            f"{name}.{expert}.{part}"
            for name, (count, parts) in experts.items()
            for expert in range(count)[:most]
            for part in {*EXPERT_PARTS, *parts}
        }

    # transformers tries each entry on each module, so its lists name only the first expert.
    short = sorted({*wide, *experts, *each_expert(1)})
    if format == "fp8-block":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": short,
            "ignored_layers": sorted({*short, *each_expert(None)}),
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    group: dict[str, Any] = {"targets": ["Linear"], "output_activations": None}
    if format == "fp8-channel":
        group["format"] = "float-quantized"
        group["weights"] = {**fp8, "strategy": "channel"}
        group["input_activations"] = {**fp8, "strategy": "token", "dynamic": True}
    else:
        group["format"] = "nvfp4-pack-quantized"
        group["weights"] = {**fp8, "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        group["weights"]["scale_dtype"] = "torch.float8_e4m3fn"
        group["input_activations"] = None
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": group["format"],
        "config_groups": {"group_0": group},
        "ignore": [*short, *(rf"re:{re.escape(name)}\." for name in sorted(experts))],
    }
