"""Reads the configuration of NVIDIA's ModelOpt, in the form of either of its files."""

import dataclasses

from narrowgemm.checkpoints._scheme import (
    ANY_LAYER,
    MXFP4,
    MXFP8,
    Scheme,
    Settings,
    block_of,
    one_of,
)
from narrowgemm.checkpoints._scheme_compressed import read_compressed_tensors

FILE = "hf_quant_config.json"
METHODS = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")

_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "FP8": Scheme("fp8", "static", unblocked=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "dynamic", unblocked=True),
    "W8A16_FP8": Scheme("fp8", "wide", unblocked=True),
    "FP8_PB_WO": Scheme("fp8", "wide", (128, 128)),
    "FP8_PB_REAL": Scheme("fp8", "wide", (128, 128)),
    "FP8_BLOCK_SCALES": Scheme("fp8", "dynamic", (128, 128)),
    "NVFP4": Scheme("nvfp4", "static"),
    "W4A16_NVFP4": Scheme("nvfp4", "wide"),
    "MXFP4": MXFP4,
    "W4A16_MXFP4": MXFP4,
    "MXFP8": MXFP8,
    _MIXED: Scheme(),
    None: Scheme(),  # Only the KV cache is quantised.
}


def is_vague(settings: Settings) -> bool:
    """Whether it leaves the algorithms to `FILE`."""
    settings = settings.get("quantization") or settings
    algorithm = str(settings.get("quant_algo") or _MIXED).upper()
    return algorithm == _MIXED and not settings.get("quantized_layers")


def read_modelopt(settings: Settings) -> dict[str, Scheme]:
    """Return the scheme of the model, and of each layer that has its own."""
    settings = settings.get("quantization") or settings
    if is_vague(settings) and settings.get("config_groups"):
        return read_compressed_tensors({"config_groups": settings["config_groups"]})
    layers = settings.get("quantized_layers") or {}
    return {ANY_LAYER: _scheme("", settings)} | {
        layer: _scheme(f"{layer}.", entry) for layer, entry in layers.items()
    }


def _scheme(prefix: str, entry: Settings) -> Scheme:
    scheme = _ALGORITHMS[one_of(f"{prefix}quant_algo", entry.get("quant_algo"), _ALGORITHMS)]
    for key in ("has_zero_point", "pre_quant_scale"):
        one_of(prefix + key, entry.get(key), (False, None))
    size = entry.get("group_size") or None
    if scheme.format == "nvfp4":
        one_of(f"{prefix}group_size", size, (16, None))
    if scheme in (MXFP4, MXFP8):
        one_of(f"{prefix}group_size", size, (32, None))
    elif scheme.block and size:
        return dataclasses.replace(scheme, block=block_of(f"{prefix}group_size", [size, size]))
    return scheme
