"""Writes `quantization_config`."""

from typing import Any


def describe(format: str, wide: list[str]) -> dict[str, Any]:
    """Return the `quantization_config` of one of our formats, in which `wide` modules are left."""
    if format == "fp8-block":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": wide,
            "ignored_layers": wide,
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
        "ignore": wide,
    }
