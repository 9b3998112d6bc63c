"""Random matrices as each kind of checkpoint stores them, with their values in FP64."""

from typing import NamedTuple

import torch

from narrowgemm._checker import decode_blocks, decode_nvfp4
from operands import ceil_div, random_codes
from packed_checkpoints import store_int4, store_mxfp4, store_mxfp8

INPUT_SCALE = 2.0**-8


class Checkpoint(NamedTuple):
    config: dict
    format: str
    is_static: bool = False
    is_modelopt: bool = False


def _compressed(format, weights, activations):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": [],
    }


def _compressed_fp8(weights, activations):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    return _compressed("float-quantized", fp8 | weights, fp8 | activations)


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": []}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
_MX |= {"scale_dtype": "torch.uint8"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_GROUPS = {"bits": 4, "group_size": 128}
_GPTQ = {"sym": True, "desc_act": False, "modules_in_block_to_quantize": ["qkv_proj", "down_proj"]}
PACKED = {
    "compressed-int4": Checkpoint(_compressed("pack-quantized", _INT4, None), "int4"),
    "compressed-int4-zeros": Checkpoint(
        _compressed("pack-quantized", _INT4 | {"symmetric": False}, None), "int4"
    ),
    "gptq": Checkpoint(_GROUPS | _GPTQ | {"quant_method": "gptq"}, "int4"),
    "awq": Checkpoint(_GROUPS | {"quant_method": "awq", "zero_point": True}, "int4"),
    "compressed-mxfp4": Checkpoint(
        _compressed("mxfp4-pack-quantized", _MX | {"num_bits": 4}, None), "mxfp4"
    ),
    "compressed-mxfp8": Checkpoint(
        _compressed(
            "mxfp8-quantized", _MX | {"num_bits": 8}, _MX | {"num_bits": 8, "dynamic": True}
        ),
        "mxfp8",
    ),
    "modelopt-mxfp8": Checkpoint(_modelopt("MXFP8") | {"group_size": 32}, "mxfp8"),
    "minimax-mxfp8": Checkpoint({"quant_method": "mxfp8"}, "mxfp8"),
    "gpt-oss": Checkpoint({"quant_method": "gpt_oss_mxfp4"}, "mxfp4"),
    "kimi-k3": Checkpoint({"quant_method": "mxfp4"}, "mxfp4"),  # As vLLM renames its method.
}
CHECKPOINTS = {
    **PACKED,
    "fp8-block": Checkpoint(_FP8 | {"weight_block_size": [128, 128]}, "fp8-block"),
    "fp8-block32": Checkpoint(_FP8 | {"weight_block_size": [32, 32]}, "fp8-block32"),
    "fp8-tensor": Checkpoint(_FP8, "fp8-tensor"),
    "fp8-static": Checkpoint(_FP8 | {"activation_scheme": "static"}, "fp8-tensor", True),
    "compressed-block": Checkpoint(
        _compressed_fp8(
            {"strategy": "block", "block_structure": [128, 128]},
            {"strategy": "group", "group_size": 128, "dynamic": True},
        ),
        "fp8-block",
    ),
    "compressed-channel": Checkpoint(
        _compressed_fp8({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        "fp8-channel",
    ),
    "compressed-static": Checkpoint(
        _compressed_fp8({"strategy": "tensor"}, {"strategy": "tensor"}), "fp8-tensor", True
    ),
    "compressed-nvfp4": Checkpoint(_compressed("nvfp4-pack-quantized", _FP4, None), "nvfp4"),
    "modelopt-static": Checkpoint(_modelopt("FP8"), "fp8-tensor", True, True),
    "modelopt-channel": Checkpoint(
        _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "fp8-channel", False, True
    ),
    "modelopt-block": Checkpoint(_modelopt("FP8_PB_WO"), "fp8-block", False, True),
    "modelopt-nvfp4": Checkpoint(_modelopt("NVFP4"), "nvfp4", True, True),
}


def _fp8_matrix(checkpoint, n, k):
    grids = {
        "fp8-block": (ceil_div(n, 128), ceil_div(k, 128)),
        "fp8-block32": (ceil_div(n, 32), ceil_div(k, 32)),
        "fp8-channel": (n, 1),
        "fp8-tensor": (),
    }
    codes, scale = (
        random_codes("gaussian", n, k, None),
        (torch.rand(grids[checkpoint.format]) + 0.5) / 2048,
    )
    if "block" not in checkpoint.format:
        stored = scale.squeeze() if checkpoint.is_modelopt else scale
        return {"weight": codes, "weight_scale": stored}, codes.double() * scale.double()
    name = "weight_scale_inv" if checkpoint.config["quant_method"] == "fp8" else "weight_scale"
    stored = scale[:, None, :, None] if checkpoint.is_modelopt else scale
    side = 32 if checkpoint.format == "fp8-block32" else 128
    return {"weight": codes, name: stored}, decode_blocks(codes, scale, (side, side))


def _nvfp4_matrix(checkpoint, n, k, divisor):
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
    scale = (torch.rand(n, k // 16) * 8 + 1).to(torch.float8_e4m3fn)
    if checkpoint.is_modelopt:
        stored = {"weight": codes, "weight_scale_2": torch.tensor(1 / divisor)}
    else:
        stored = {"weight_packed": codes, "weight_global_scale": torch.tensor([divisor])}
    return stored | {"weight_scale": scale}, decode_nvfp4(codes, scale) / divisor


def _packed_matrix(checkpoint, n, k):
    weight, packing = torch.randn(n, k) / 16, checkpoint.config["quant_method"]
    if checkpoint.format == "mxfp4":
        return store_mxfp4(weight, "weight" if packing == "mxfp4" else "weight_packed")
    if checkpoint.format == "mxfp8":
        return store_mxfp8(weight)
    is_symmetric = checkpoint in (PACKED["gptq"], PACKED["compressed-int4"])
    stored, values = store_int4(weight, packing, 128, is_symmetric, torch.bfloat16)
    stored.pop("g_idx", None)
    return stored, values


def matrix(checkpoint, n, k, divisor=512.0):
    """The tensors of `[n, k]` weights by name, and their values. `divisor` is NVFP4's."""
    if checkpoint in PACKED.values():
        stored, values = _packed_matrix(checkpoint, n, k)
        return stored, values.double()
    if checkpoint.format == "nvfp4":
        stored, values = _nvfp4_matrix(checkpoint, n, k, divisor)
    else:
        stored, values = _fp8_matrix(checkpoint, n, k)
    if checkpoint.is_static:
        stored["input_scale"] = torch.tensor(INPUT_SCALE)
    return stored, values


def tokens(count, k):
    """Bfloat16 that FP8 holds exactly, with a scale for each group or token or `INPUT_SCALE`."""
    codes = random_codes("gaussian", count, k, None).float()
    codes[:, ::32] = 448
    return (codes * INPUT_SCALE).bfloat16()
