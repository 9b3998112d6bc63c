"""Writes `quantization_config`."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from narrowgemm._operand import Operand
from narrowgemm.nn._wide import EXPERT_PARTS


def group_of(operand: Operand) -> dict[str, Any]:
    """Return compressed-tensors' group for such weights, with their usual activations."""
    return _group(operand.format, operand.group_size, operand.zero_point is None)


def _group(format: str, group_size: int | None, symmetric: bool = True) -> dict[str, Any]:
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    fp4, by_16 = fp8 | {"num_bits": 4}, {"strategy": "tensor_group", "group_size": 16}
    by_32 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    integer = {"type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group_size}
    packing, weights, inputs = {
        "fp8-channel": (
            "float-quantized",
            fp8 | {"strategy": "channel"},
            fp8 | {"strategy": "token", "dynamic": True},
        ),
        "nvfp4": (
            "nvfp4-pack-quantized",
            fp4 | by_16 | {"scale_dtype": "torch.float8_e4m3fn"},
            None,
        ),
        "mxfp4": ("mxfp4-pack-quantized", fp4 | by_32, None),
        "mxfp8": ("mxfp8-quantized", fp8 | by_32, fp8 | by_32 | {"dynamic": True}),
        "int4": ("pack-quantized", fp4 | integer, None),
    }[format]
    return {
        "targets": ["Linear"],
        "output_activations": None,
        "format": packing,
        "weights": weights,
        "input_activations": inputs,
    }


def make_static(groups: Iterable[dict[str, Any]]) -> None:
    """Have groups of FP8 or NVFP4 weights declare a static scale for each layer's activations."""
    for group in groups:
        is_nvfp4 = group["weights"]["num_bits"] == 4
        change = {"dynamic": "local"} if is_nvfp4 else {"strategy": "tensor"}
        group["input_activations"] = group["weights"] | change


def describe(
    format: str,
    wide: Collection[str],
    experts: Mapping[str, tuple[int, Collection[str]]],
    group_size: int | None = None,
) -> dict[str, Any]:
    """Return the `quantization_config` of one of our formats.

    Args:
        format: The format's name.
        wide: The layers that stay wide, under every name that a reader may ask about.
        experts: Likewise the layers of experts, with their counts and their projections' names.
            Engines ask about an expert's projection, also where the file holds a stack.
        group_size: Of INT4, by default 128.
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
    group = _group(format, group_size or 128)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": group["format"],
        "config_groups": {"group_0": group},
        "ignore": [*short, *(rf"re:{re.escape(name)}\." for name in sorted(experts))],
    }
